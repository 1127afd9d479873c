"""vLLM's routes for changing weights and adapters in place (docs/vllm.md, section 14). None needs the API key."""

PAUSE = "/pause?mode=wait"  # it also waits for leases, and then clears the prefix cache and every connector's tier
RESUME = "/resume"
IS_PAUSED = "/is_paused"
COLLECTIVE_RPC = "/collective_rpc"
SET_VERSION = "/update_weight_version"
WEIGHT_INFO = "/weight_info"
ADAPTERS = "/adapters"
TRANSFERS_IN_FLIGHT = "vllm:rl_weight_update_operations_in_flight"  # a metric

DEV_MODE_VARIABLE = "VLLM_SERVER_DEV_MODE"
RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
NO_LORA_FLAG = "--no-enable-lora"
