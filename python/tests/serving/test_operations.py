"""What an operator does to running servers: starts, drains, retries and upgrades."""

import contextlib
import os
import signal
from types import SimpleNamespace

import models
import pytest
from servers import Server, connector, counting, new_prompt, start, vllm_router

from harness import eventually, start_agents
from toy_servers import agent_again


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Prefill starts before its agent, and decode has the connector under `MultiConnector`."""
    folder = tmp_path_factory.mktemp("llama")
    models.save(folder, models.LLAMA)
    with contextlib.ExitStack() as stack:
        agents = stack.enter_context(start_agents())
        agents[0].kill()
        several = connector(agents[1], "fail") | {
            "kv_connector": "MultiConnector",
            "kv_connector_module_path": None,
            "kv_connector_extra_config": {"connectors": [connector(agents[1])]},
        }
        prefill = Server("operations-0", connector(agents[0], "fail"), model=folder)
        stack.enter_context(prefill)
        decode = stack.enter_context(Server("operations-1", several, model=folder))
        eventually(lambda: prefill.answers() or "for the agent" in prefill.log.read_text(), 1500)
        assert not prefill.answers()
        agents[0] = stack.enter_context(agent_again(agents[0]))
        for server in (prefill, decode):
            server.wait_until_ready()
        yield SimpleNamespace(
            agents=agents, prefill=prefill, decode=decode, model=folder, stack=stack
        )


def assert_loads(prefill, decode, length=150):
    prompt = new_prompt(length)
    with counting(decode) as count:
        assert decode.tokens(prompt, prefill.prefill(prompt)) == prefill.alone(prompt)
    assert (count.computed, count.loaded) == (1, length - 1)


def test_a_server_that_started_before_its_agent_serves(cluster):
    assert_loads(cluster.prefill, cluster.decode)
    assert cluster.decode.metric("kvferry_loads_total", '"ok"') == 1


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_without_prefills_agent_decode_computes_and_never_tries_to_load(cluster, ending):
    prefill, decode = cluster.prefill, cluster.decode
    series = [("kvferry_recomputes_total", "prefill_unavailable"), ("kvferry_loads_total", "")]
    series.append(("external_prefix_cache_hits_total", ""))
    before, prompt = [decode.metric(*each) for each in series], new_prompt(150)
    cluster.agents[0].process.send_signal(ending)
    eventually(lambda: prefill.metric("kvferry_agent_available") == 0)
    with contextlib.ExitStack() as stack:
        (router,) = start(stack, vllm_router(prefill, decode))
        assert router.tokens(prompt) == prefill.alone(prompt)
    assert [decode.metric(*each) for each in series] == [before[0] + 1, *before[1:]]

    cluster.agents[0].process.wait(20)
    cluster.agents[0] = cluster.stack.enter_context(agent_again(cluster.agents[0]))
    eventually(lambda: prefill.metric("kvferry_agent_available") == 1)
    assert_loads(prefill, decode)


def test_a_server_of_the_first_release_works_with_a_new_one_and_is_retried_there(cluster):
    """One server does for both, since each takes a minute to start."""
    if not (old := os.environ.get("KVFERRY_OLD_RELEASE")):
        pytest.skip("needs the first release: run scripts/test-vllm")
    transfer, env = connector(cluster.agents[1], "fail"), {"PYTHONPATH": f"{old}/python"}
    with contextlib.ExitStack() as stack:
        (first,) = start(stack, Server("first-release", transfer, env=env, model=cluster.model))
        assert "vllm:kvferry" not in first.call("/metrics")[1]
        assert_loads(first, cluster.prefill)
        assert_loads(cluster.prefill, first)

        prompt = new_prompt(150)
        params = cluster.prefill.prefill(prompt)
        with counting(first) as count:
            answer = first.tokens(prompt, params)
        assert count.loaded == 149
        eventually(lambda: cluster.prefill.metric("kv_cache_usage_perc") == 0)
    # The first decoder has been killed, after it took the prompt.
    with counting(cluster.decode) as count:
        assert cluster.decode.tokens(prompt, params) == answer == cluster.prefill.alone(prompt)
    assert (count.computed, count.loaded) == (1, 149)
