"""An agent with one tool, for the clients' virtualenv: `weather_agent.py MODEL responses|chat`.

It runs once whole and once streamed, and prints what happened each time as JSON.
"""

import asyncio
import json
import sys

from agents import Agent, Runner, function_tool, set_default_openai_api

QUESTION = "Is it colder in Oslo or in Zürich?"


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return {"Oslo": "-3 °C", "Zürich": "4 °C"}[city]


def summarize(result):
    return {
        "tool results": [item.output for item in result.new_items if item.type == "tool_call_output_item"],
        "answer": result.final_output,
        "requests": len(result.raw_responses),
    }


async def main(model, api):
    if api == "chat":
        set_default_openai_api("chat_completions")
    agent = Agent(name="Forecaster", instructions="Use the tool.", model=model, tools=[weather])
    whole = await Runner.run(agent, QUESTION)
    streamed = Runner.run_streamed(agent, QUESTION)
    async for _ in streamed.stream_events():
        pass
    print(json.dumps({"whole": summarize(whole), "streamed": summarize(streamed)}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
