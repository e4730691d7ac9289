"""How a user's scorer is called."""

import asyncio
import types

import pytest

from llmft import ConfigError
from llmft.scoring.scorers import Scorers

TWO_AT_ONCE = asyncio.Semaphore(2)
QUESTIONS = [types.SimpleNamespace(columns={}, prompt="say", completion=str, place="line 1")] * 5


async def judge(completion_ids):
    async def one(ids):
        async with TWO_AT_ONCE:
            await asyncio.sleep(0)
            return len(ids)

    return await asyncio.gather(*map(one, completion_ids))


def test_an_async_scorer_keeps_its_loop_also_within_a_notebooks():
    scorers = Scorers(["tests.scoring.test_scorers:judge"], "scorers")

    async def in_a_loop():
        return scorers.score(QUESTIONS, [[1, 2]] * 5)

    assert scorers.score(QUESTIONS, [[1, 2]] * 5) == asyncio.run(in_a_loop()) == {"judge": [2] * 5}


@pytest.mark.parametrize("scorer", ["exact_match", "contains", "final_number"])
def test_a_list_of_answers_is_refused_and_never_compared_as_text(scorer):
    responses = "7", [{"role": "assistant", "content": "7"}], ["7", "seven"]
    rows = [
        types.SimpleNamespace(columns={"response": each}, place=f"line {at}") for at, each in enumerate(responses, 1)
    ]

    with pytest.raises(ConfigError, match=f"line 3: response is a list, .* give {scorer} one text"):
        Scorers([scorer], "scorers").check_rows(rows, "rows.jsonl")


@pytest.mark.parametrize(
    "response",
    [
        "{'name': 'add', 'arguments': {'a': 1}}",
        {"name": "add", "arguments": "{a: 1}"},
        '<tool_call>{"args": {}, "name": "add"}</tool_call>',
        {"role": "assistant", "tool_calls": [{"arguments": {}}]},
    ],
)
def test_a_call_that_cannot_be_read_is_not_taken_for_none(response):
    call = {"name": "add", "arguments": {}}
    responses = call, [{"role": "assistant", "tool_calls": [call]}, {"role": "assistant", "content": "Done."}], response
    rows = [types.SimpleNamespace(columns={"response": each}, place=f"line {at}") for at, each in enumerate(responses)]

    with pytest.raises(ConfigError, match="line 2: response has a call that cannot be read"):
        Scorers(["tool_call"], "scorers").check_rows(rows, "rows.jsonl")
