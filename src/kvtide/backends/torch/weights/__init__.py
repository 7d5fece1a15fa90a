"""The weights on the device: floats as plain tensors, and quantized ones packed."""
