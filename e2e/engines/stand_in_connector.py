"""Runs inside vLLM, in place of the offloading connector, which the CPU build cannot start."""

import os
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class StandInConnector(ExampleConnector, SupportsHMA):
    """vLLM's ExampleConnector, which keeps prompts' KV cache in files, but only while its folder exists.

    It ignores salts and adapters, so it would spoil other tests if it were always on.
    """

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if not Path(self._storage_path).is_dir():
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def _found_match_for_prompt(self, prompt_token_ids, mm_hashes):
        """What counts as found is not stored."""
        return not Path(self._storage_path).is_dir() or super()._found_match_for_prompt(prompt_token_ids, mm_hashes)

    def reset_cache(self):
        """It only notes which engine was asked, in a file beside its folder."""
        with Path(self._storage_path).with_name("cleared").open("a") as notes:
            notes.write(f"{os.getpid()}\n")
        return True

    def request_finished_all_groups(self, request, block_ids):
        """As with the real tier, vLLM's hybrid cache manager stays on."""
        return False, None
