"""Which layers of a vLLM worker need the daemon. A stand-in client says what a GPU would map."""

import dataclasses
from unittest import mock

import pytest
import torch

import expertd
from expertd.integrations._daemon import Daemon, DaemonLayer


def layer_of(client, *, mapped, cached):
    info = client.models()[0].layers[0]
    info = dataclasses.replace(info, stream_device="cuda:0" if cached else "")
    stand_in = mock.Mock(expertd.Client)
    stand_in.map_layer.return_value = mapped
    return DaemonLayer(Daemon(stand_in), "abc", info, torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("mapped", "cached", "needed"),
    [(True, False, set()), (True, True, {"abc"}), (False, False, {"abc"}), (False, True, {"abc"})],
)
def test_only_resident_mapped_layers_go_on_alone(mapped, cached, needed, client):
    layer = layer_of(client, mapped=mapped, cached=cached)
    assert layer.daemon.needed_for == needed and layer.needs_daemon == bool(needed)


def test_outside_a_step_a_cached_layer_stays_mapped_and_is_checked_at_once(client):
    layer = layer_of(client, mapped=True, cached=True)
    x = torch.zeros(1, layer.info.hidden, dtype=torch.bfloat16)
    layer.moe_layer(x, x.clone(), None)
    assert layer.daemon.client.moe_layer.call_args.kwargs["stream_ordered"]
    layer.daemon.client.check.side_effect = expertd.Error("UNAVAILABLE", "the cache has gone")
    with pytest.raises(expertd.Error, match="the cache has gone"):
        layer.moe_layer(x, x.clone(), None)
