"""The methods of `_native.Model` that pack weights and record operations, as calls to driver_operations.h."""

import numpy as np


class PipedOperations:
    def add_matrix(self, rows, source, gated, target, smoothing):
        return self._call(b"M", [source, *_shape(rows, source), gated, target], smoothing, (), rows)

    def add_table(self, rows, source):
        return self._call(b"T", [source, *_shape(rows, source)], (), (), rows)

    def weight_bytes(self):
        return self._call(b"W", [])

    def embed(self, matrix, scale=1):
        return self._call(b"E", [matrix], [scale])

    def norm(self, x, gain, run, epsilon):
        return self._call(b"N", [x, run], gain, [epsilon])

    def linear(self, x, gain, matrix, bias, residual, scale=1, activation=(0, 0, 0)):
        return self._call(b"L", [x, matrix, residual, activation[0]], gain, bias, np.float32([scale, *activation[1:]]))

    def linear_by_head(self, x, matrices):
        return self._call(b"B", [x, *matrices])

    def columns(self, x, start, stop):
        return self._call(b"C", [x, start, stop])

    def join(self, parts):
        return self._call(b"J", parts)

    def add(self, x, y, scale):
        return self._call(b"A", [x, y], [scale])

    def gate(self, x, by, squash):
        return self._call(b"G", [x, by, squash])

    def convolve(self, x, places, weights, bias, squash):
        return self._call(b"V", [x, squash], weights, bias, places)

    def scan(self, qkv, rates, places, is_delta, sizes, decay, step_bias, skip, step_limits):
        return self._call(b"R", [qkv, rates, is_delta, *sizes], decay, step_bias, skip, np.float32(step_limits), places)

    def experts(self, x, routed_by, router, gate_up, down, activation, routing, choice_bias, gains, residual):
        integers, arrays = [x[0], routed_by[0], residual, activation[0], *routing], [np.float32(activation[1:])]
        for matrices, bias, scale in (router, gate_up, down):
            arrays += np.int32(matrices), bias, np.float32(scale)
        return self._call(b"X", integers, x[1], routed_by[1], *arrays, choice_bias, gains)

    def select(self, x):
        return self._call(b"S", [x])

    def head(self, x, gain, matrix, scale=1, cap=None):
        self._call(b"H", [x, matrix], gain, [scale] if cap is None else [scale, cap])


def _shape(rows, source):
    return len(rows), rows.shape[1] // (4 if source == 2 else 2)
