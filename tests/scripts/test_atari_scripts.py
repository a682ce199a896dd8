"""What the Atari scripts add to the algorithms. The functions that they share with other scripts are tested there."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete

from cleanrl import crossq_atari, rainbow_atari, sac_atari
from cleanrl.runtime import BadInput, parse
from cleanrl.tools.scripts import import_script
from tests.support import SCRIPTS, checkpoint_of, config_of, scalars_of, train_tiny

ATARI = [script for script in SCRIPTS if "atari" in script]
FRAMES = Box(0, 255, (4, 36, 36), "uint8")


@pytest.mark.parametrize("script", ATARI)
def test_every_script_takes_a_protocol_and_refuses_frames_too_small_for_it(script):
    args = parse(import_script(script).Args, ["--protocol", "dreamer-v3", "--noop-max", "7"])
    assert (args.screen_size, args.full_action_space, args.terminal_on_life_loss, args.noop_max) == (64, True, False, 7)
    with pytest.raises(BadInput, match="--screen-size must be at least 36"):
        train_tiny(script, env_id="tests.envs:ThreeLives-v0", screen_size=35)


@pytest.mark.parametrize("name", ["a2c_atari", "ppo_atari", "ppo_atari_lstm", "ppo_atari_multigpu", "ppo_rnd_atari"])
@pytest.mark.parametrize(("flags", "planes"), [([], [32, 64, 64]), (["--channels", "16"], [16, 32, 32])])
def test_channels_set_the_width_of_the_convolutions(name, flags, planes):
    script = import_script(name)
    agent = script.Agent(FRAMES, Discrete(3), parse(script.Args, flags))
    assert [layer.out_channels for layer in agent.modules() if isinstance(layer, torch.nn.Conv2d)] == planes
    assert agent.act(torch.zeros(2, *FRAMES.shape, dtype=torch.uint8))[0].shape == (2,)


def test_the_laptop_spec_is_the_same_for_every_game():
    pong, breakout = (
        vars(parse(import_script("ppo_atari").Args, ["--spec", "laptop", "--env-id", f"ALE/{game}-v5"]))
        for game in ("Pong", "Breakout")
    )
    assert {name for name in pong if pong[name] != breakout[name]} == {"env_id"}
    assert pong["screen_size"] < 84 and pong["sticky_action_probability"] == 0.25


@pytest.mark.parametrize("script", ["dqn_atari", "c51_atari", "rainbow_atari", "sac_atari", "crossq_atari"])
def test_replay_holds_signs_and_lost_lives_and_the_log_holds_whole_games(script):
    folder = train_tiny(script, env_id="tests.envs:ThreeLives-v0", total_timesteps=96)
    (file,) = (folder / "replay" / "replay").iterdir()
    stored = torch.load(file, weights_only=True)
    assert (stored["reward"].tolist(), stored["terminated"].tolist()) == ([1] * 96, [True] * 96)
    assert {score for _, score in scalars_of(folder)["charts/episodic_return"]} == {100}


def test_the_network_has_the_papers_size():
    layers, features = rainbow_atari.nature_convolutions(Box(0, 255, (4, 84, 84), "uint8"))
    assert torch.nn.Sequential(*layers)(torch.zeros(1, 4, 84, 84)).shape[1] == features == 3136


def test_a2c_takes_one_rmsprop_step_for_each_rollout():
    folder = train_tiny("a2c_atari", env_id="tests.envs:Catch-v0")
    assert checkpoint_of(folder)["parts"]["optimizer"]["state"][0]["square_avg"].any()
    assert checkpoint_of(folder)["parts"]["optimizer"]["steps"] == 4
    rates = [rate for _, rate in scalars_of(folder)["charts/learning_rate"]]
    assert rates == pytest.approx([7e-4, 5.25e-4, 3.5e-4, 1.75e-4])


def test_sac_takes_cleanrls_update_frequency_and_counts_target_moves_in_steps(monkeypatch):
    moves = []
    monkeypatch.setattr(sac_atari, "move_target", lambda *arguments: moves.append(arguments))
    folder = train_tiny("sac_atari", env_id="tests.envs:Catch-v0", update_frequency=16, target_network_frequency=50)
    assert config_of(folder)["settings"]["updates_per_step"] == 1 / 16
    assert checkpoint_of(folder)["parts"]["critic_optimizer"]["steps"] == (256 - 64) / 16
    assert len(moves) == 5


@pytest.mark.parametrize("script", ["sac_atari", "crossq_atari"])
def test_the_temperature_has_its_own_step_size_and_the_networks_a_large_epsilon(script):
    folder = train_tiny(script, env_id="tests.envs:Catch-v0", total_timesteps=68, policy_frequency=1, alpha_lr=0.5)
    parts = checkpoint_of(folder)["parts"]
    fall = math.log(config_of(folder)["settings"]["alpha"]) - parts["log_alpha"].item()
    assert fall == pytest.approx(0.5, abs=0.02)  # Adam's first step is its step size, less a little for ε
    assert [parts[f"{name}_optimizer"]["param_groups"][0]["eps"] for name in ("actor", "critic")] == [1e-4, 1e-4]


def test_crossq_statistics_move_once_for_each_update_and_never_in_acting():
    folder = train_tiny("crossq_atari", env_id="tests.envs:Catch-v0")
    parts = checkpoint_of(folder)["parts"]
    counts = [
        {int(value) for name, value in parts[part].items() if name.endswith("batches")} for part in ("critics", "agent")
    ]
    assert counts == [{48}, {16}]
    critics = crossq_atari.Critics(FRAMES, Discrete(3), crossq_atari.Args(critic_hidden_size=8))
    assert critics(torch.zeros(5, *FRAMES.shape, dtype=torch.uint8)).shape == (2, 5, 3)


@pytest.mark.parametrize(("script", "output_scale"), [(sac_atari, 0.1), (crossq_atari, 0.01)])
def test_weights_start_as_hes_and_the_last_layers_smaller(script, output_scale):
    torch.manual_seed(0)
    actor = script.Agent(FRAMES, Discrete(18), script.Args()).actor
    layers = [layer for layer in actor if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)]
    deviations = [0.0884, 0.0625, 0.0589, 0.1768, 0.0625 * output_scale]  # √(2 / inputs), for 256, 512, 576, 64 and 512
    assert [layer.weight.std().item() for layer in layers] == pytest.approx(deviations, rel=0.03)
    assert not any(layer.bias.any() for layer in layers)


def test_a_noisy_layer_equals_one_with_perturbed_weights(monkeypatch):
    layer = rainbow_atari.NoisyLinear(4, 2, noise_scale=0.5)
    assert {value for sigma in layer.spread.parameters() for value in sigma.flatten().tolist()} == {0.25}
    torch.nn.init.normal_(layer.spread.weight)
    noise = {4: torch.tensor([1.0, -2.0, 0.5, 3.0]), 2: torch.tensor([-1.0, 4.0])}
    monkeypatch.setattr(rainbow_atari, "factor_noise", lambda like: noise[like.shape[1]])
    weight = layer.mean.weight + layer.spread.weight * torch.outer(noise[2], noise[4])
    x = torch.randn(3, 4)
    torch.testing.assert_close(layer(x, noisy=True), x @ weight.T + layer.mean.bias + layer.spread.bias * noise[2])
    torch.testing.assert_close(layer(x, noisy=False), x @ layer.mean.weight.T + layer.mean.bias)


def test_factor_noise_is_the_signed_root_of_a_normal():
    torch.manual_seed(0)
    noise = rainbow_atari.factor_noise(torch.empty(100_000))
    moments = [noise.mean().item(), noise.square().mean().item(), noise.pow(4).mean().item()]
    assert moments == pytest.approx([0, math.sqrt(2 / math.pi), 1], abs=0.015)


def test_duelling_centres_each_atom_over_the_actions():
    logits = rainbow_atari.duelling_logits(torch.tensor([[10.0, 20.0]]), torch.tensor([[[1.0, 0.0], [3.0, 8.0]]]))
    assert logits.tolist() == [[[9, 16], [11, 24]]]


def test_the_online_network_chooses_and_the_target_network_values():
    target_logits = torch.tensor([[[0.2, 0.3, 0.5], [0.6, 0.4, 0.0]]]).log().expand(2, 2, 3)
    batch = rainbow_atari.Batch(None, None, torch.tensor([0.0, 0.5]), torch.tensor([0.5, 0.0]), None)
    online_q, atoms = torch.tensor([[0.0, 1.0]] * 2), torch.tensor([-1.0, 0.0, 1.0])
    target = rainbow_atari.double_categorical_target(batch, online_q, target_logits, atoms)
    torch.testing.assert_close(target, torch.tensor([[0.3, 0.7, 0.0], [0.0, 0.5, 0.5]]))


def test_the_divergence_is_0_for_a_perfect_prediction_and_finite_for_empty_atoms():
    target = torch.tensor([[0.25, 0.25, 0.5], [0.0, 0.5, 0.5]])
    divergence = rainbow_atari.categorical_divergence(target[:1].log().expand(2, 3), target)
    assert divergence.tolist() == pytest.approx([0, 0.5 * math.log(2)], abs=1e-6)


def test_rainbows_loss_weighs_each_divergence():
    divergence, weight, atoms = torch.tensor([2.0, 4.0]), torch.tensor([1.0, 0.5]), torch.tensor([0.0, 3.0, 6.0])
    loss, metrics = rainbow_atari.weighted_kl_loss(torch.zeros(2, 3), divergence, weight, atoms)
    assert [loss, *metrics.values()] == pytest.approx([2, 2, 3, 0.75])


def test_rainbow_scales_a_long_gradient_down_to_the_given_length():
    folder = train_tiny("rainbow_atari", env_id="tests.envs:Catch-v0", total_timesteps=68, max_grad_norm=0.01)
    adam = checkpoint_of(folder)["parts"]["optimizer"]
    assert adam["steps"] == 1
    length = torch.cat([own["exp_avg"].flatten() for own in adam["state"].values()]).norm()
    assert length.item() == pytest.approx((1 - 0.9) * 0.01, rel=1e-3)  # Adam's first mean is (1 - β₁) × the gradient


def test_rainbow_learns_its_noise_and_prioritises_by_the_divergence():
    folder = train_tiny("rainbow_atari", env_id="tests.envs:Catch-v0")
    parts = checkpoint_of(folder)["parts"]
    assert all(sigma.std() > 0 for name, sigma in parts["agent"].items() if "spread" in name)
    priorities = parts["priorities"]["priorities"]
    assert len(priorities) == 200
    assert priorities.min() < 0.5  # a nearly uniform prediction of a nearly uniform target
    assert priorities.max() == pytest.approx(math.sqrt(math.log(51)), abs=0.15)  # and of a certain one, at an ending
