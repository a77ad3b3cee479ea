"""The benchmarks of a checkout: whole models, and the choice of cases."""

import math

import pytest
import torch

from benchmarks import peers, running, sides, summaries, zoo
from benchmarks.sections import Trial, sweep
from bnorm import activations
from bnorm.bench import cases
from support import warm

MLP = zoo.Model.parse("plain:mlp 4x8")


def test_a_model_beside_a_peer_in_a_process_each():
    row = peers.measure(MLP, True, ["tuned"], rounds=2)
    assert {name: len(own) for name, own in row["seconds"].items()} == {
        "tuned": 2,
        "bnorm tuned": 2,
    }
    expected = float(peers.step(MLP, True, peers.PEERS["tuned"])())
    assert row["facts"]["bnorm tuned"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert [line[0] for line in summaries.sides(row).rows] == ["tuned", "bnorm tuned"]


@pytest.mark.parametrize("peer", peers.PEERS)
def test_bnorm_gets_its_peers_heap_and_layout(peer):
    theirs, ours = (peers.side([MLP], False, name) for name in (peer, peers.OURS[peer]))
    assert theirs.environment == ours.environment
    assert bool(ours.environment) == (peer != "stock")
    assert [side.builds[0].args[-1].converted for side in (theirs, ours)] == [False, True]


def test_channels_last_reaches_the_weights_and_the_input(monkeypatch):
    monkeypatch.setattr(zoo, "_module", lambda _: torch.nn.Conv2d(3, 4, 3))
    module, x = zoo.build(MLP._replace(shape=(2, 3, 5, 5)), channels_last=True)
    assert (module.weight.stride(1), x.stride(1)) == (1, 1)


@pytest.mark.parametrize("name", ["bnorm stock", "folded", "bnorm folded", "bnorm autocast"])
def test_each_setup_predicts_what_stock_does(name):
    stock, other = (float(peers.step(MLP, False, peers.SETUPS[n])()) for n in ("stock", name))
    assert other == pytest.approx(stock, rel=0.25 if "autocast" in name else 1e-3)


@pytest.mark.parametrize("ours", [1.02, math.nan])
def test_another_loss_stops_the_run(ours):
    with pytest.raises(SystemExit, match="losses differ"):
        sides.check_losses(1.0, ours)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [({}, "abd"), ({"with_extras": True}, "abcd"), ({"quick": True}, "ad"), ({"only": "2"}, "d")],
)
def test_the_choice_of_cases(choice, expected):
    trials = [
        Trial(group, case, dict, case == "c") for group, case in zip("1112", "abcd", strict=True)
    ]
    assert "".join(trial.case for trial in running.Choice(**choice).among(trials)) == expected


def test_the_sweep_covers_what_it_says_and_measures_a_case():
    drawn = [sweep.draw(seed) for seed in range(sweep.SEEDS)]
    assert {dtype for _, dtype in drawn} == set(cases.DTYPES)
    assert {case.activation for case, _ in drawn} == {"none", *activations.NAMES}
    channels = [case.shape[1] for case, _ in drawn]
    assert (min(channels), max(channels) > 3000) == (1, True)
    small = next(trial for trial in sweep.trials() if trial.group == "Step, under 100 KB")
    assert small.measure(1)["seconds"].keys() == {"torch", "bnorm"}


def test_a_peer_runs_without_bnorms_changes_to_pytorch():
    program = (
        "import sys; from benchmarks import peers, zoo;"
        "peers.step(zoo.Model.parse('plain:mlp 4x8'), True, peers.PEERS['stock'])();"
        "sys.exit('bnorm.torch' in sys.modules)"
    )
    warm.run("-c", program)
