"""One agent's request, in the words of each API."""

from typing import Any

from baton_core.vllm.request import CHAT, MESSAGES, RESPONSES

Json = dict[str, Any]

PATHS = (CHAT, MESSAGES, RESPONSES)
NAMED_TOOL = "weather"
SCHEMAS: dict[str, Json] = {
    "edit": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "lines": {"type": "array", "items": {"type": "string"}}},
        "required": ["path", "lines"],
    },
    NAMED_TOOL: {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 14}},
        "required": ["city", "days"],
    },
}


def agent_request(path: str, text: str, *, choice: str = "auto", strict: bool = False, single: bool = False) -> Json:
    """`choice` is auto, none, required or named. With `single`, only one call is allowed."""
    messages = [{"role": "user", "content": text}]
    strictness = {"strict": True} if strict else {}
    if path == MESSAGES:
        tool_choice: Json = {"type": {"required": "any", "named": "tool"}.get(choice, choice)}
        if choice == "named":
            tool_choice["name"] = NAMED_TOOL
        if single:
            tool_choice["disable_parallel_tool_use"] = True
        tools = [{"name": name, "input_schema": schema, **strictness} for name, schema in SCHEMAS.items()]
        return {"messages": messages, "max_tokens": 1000, "tools": tools, "tool_choice": tool_choice}

    def function(**fields: object) -> Json:
        return {"type": "function", "function": fields} if path == CHAT else {"type": "function", **fields}

    return {
        "messages" if path == CHAT else "input": messages,
        "tools": [function(name=name, parameters=schema, **strictness) for name, schema in SCHEMAS.items()],
        "tool_choice": function(name=NAMED_TOOL) if choice == "named" else choice,
        "parallel_tool_calls": not single,
    }
