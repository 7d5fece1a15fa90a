"""Sends a conversation back to the replica that has seen it, and a new one to the idlest.

It lives in the gateway's process, and ends with it.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from ray.exceptions import RayError
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvtide.cluster.conversations import Conversations

_MOST_IMBALANCE = 8  # requests more on the busiest replica than on the idlest; beyond it, load decides
_LEAST_MATCH = 0.3  # of a fingerprint


class ConversationRouter(RequestRouter):
    def initialize_state(self, **_: object) -> None:
        self._conversations: dict[ReplicaID, Conversations] = defaultdict(Conversations)
        self._turn = 0

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        for gone in self._conversations.keys() - self.curr_replicas.keys():
            del self._conversations[gone]

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray takes the first with the shortest queue, from the first group in which one has room."""
        loads = [load for load in await asyncio.gather(*map(self._load, candidate_replicas)) if load is not None]
        homes = []
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or Ray would ask full replicas without a pause
            if max(loads, default=0) - min(loads, default=0) <= _MOST_IMBALANCE:
                homes = self._find_homes(pending_request.args[0].prompt, candidate_replicas)
        self._turn += not homes  # idle replicas take turns, so that all pools fill
        first = self._turn % len(candidate_replicas)
        return [homes, candidate_replicas[first:] + candidate_replicas[:first]]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        self._conversations[replica_id].add(pending_request.args[0].prompt)

    def _find_homes(self, fingerprint: str, replicas: list[RunningReplica]) -> list[RunningReplica]:
        matches = [self._conversations[replica.replica_id].match(fingerprint) for replica in replicas]
        needed = max(1, _LEAST_MATCH * len(fingerprint), *matches)
        return [replica for replica, match in zip(replicas, matches, strict=True) if match >= needed]

    async def _load(self, replica: RunningReplica) -> int | None:
        """Ray forgets a queue's length after some seconds, and would then pass over that replica, however idle."""
        load = self.replica_queue_len_cache.get(replica.replica_id)
        if load is None:
            with suppress(RayError, TimeoutError):
                seconds = self.queue_len_response_deadline_s
                async with asyncio.timeout(seconds):
                    load = await replica.get_queue_len(deadline_s=seconds)
                self.on_new_queue_len_info(replica.replica_id, load)
        return load
