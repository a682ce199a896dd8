"""DQN, QR-DQN, SAC, TD3, DDPG, TQC and CrossQ against Stable-Baselines3 and sb3-contrib.

Each change made to a peer here is on the algorithm's page.
"""

import math
from collections import deque
from unittest import mock

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
import torch.nn.functional as F
from sb3_contrib.common.torch_layers import BatchRenorm1d
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.noise import NormalActionNoise
from torch.distributions import Normal

from cleanrl import tqc_continuous_action
from cleanrl.crossq_continuous_action import BatchRenorm
from tests.peers.comparing import (
    ASTERIX,
    CARTPOLE,
    HOPPER,
    Case,
    Peer,
    assert_agrees,
    assert_mistake_shows,
    each_case,
    each_mistake,
    played_back,
)

# Two envs, and a buffer that fills up and is overwritten. No two coefficients are equal.
REPLAY = {
    "total_timesteps": 100,
    "num_envs": 2,
    "hidden_size": 16,
    "buffer_size": 80,
    "batch_size": 32,
    "learning_starts": 70,
    "gamma": 0.9,
    "n_step": 1,
}
DQN = REPLAY | {
    "train_frequency": 1,
    "learning_rate": 3e-3,
    "target_network_frequency": 8,
    "anneal_lr": True,
    "tau": 0.7,
    "end_e": 0.1,
    "exploration_fraction": 0.8,
}
DDPG = REPLAY | HOPPER | {"learning_rate": 3e-3, "tau": 0.1, "exploration_noise": 0.3}
TD3 = DDPG | {"policy_noise": 0.4, "noise_clip": 0.5}
SOFT = REPLAY | HOPPER | {"alpha": 0.5}
SAC = SOFT | {"policy_lr": 3e-3, "q_lr": 3e-3, "tau": 0.1}
TQC = SOFT | {"learning_rate": 3e-3, "tau": 0.1, "critic_hidden_size": 24, "n_critics": 3, "n_quantiles": 7}
CROSSQ = SOFT | {"policy_lr": 1e-3, "q_lr": 1e-3, "critic_hidden_size": 24, "renorm_momentum": 0.1}


def share_batches(model, recording):
    """The peer samples the same transitions, which it finds in its own buffer."""
    buffer, sample = model.replay_buffer, model.replay_buffer.sample

    def key(obs, action, next_obs):
        """Two screens of a game may be alike. Continuous actions are left out, since rounding changes them."""
        return obs.tobytes(), action.item() if action.dtype.kind == "i" else None, next_obs.tobytes()

    def same_sample(batch_size, env=None):
        stored = buffer.observations, buffer.actions, buffer.next_observations
        places = {key(*(column[at] for column in stored)): at for at in np.ndindex(buffer.size(), buffer.n_envs)}
        batch = recording.batches.popleft()
        wanted = map(key, batch.obs.numpy(), batch.action.numpy(), batch.next_obs.numpy())
        rows, envs = np.array([places[transition] for transition in wanted]).T
        with mock.patch("numpy.random.randint", side_effect=[rows, envs]):
            return sample(batch_size, env)

    buffer.sample = same_sample


def make_model(kind, recording, policy_name="MlpPolicy", envs=None, **arguments):
    args = recording.args
    model = kind(
        policy_name,
        envs or played_back(recording),
        buffer_size=args.buffer_size,
        batch_size=args.batch_size,
        learning_starts=args.learning_starts,
        gamma=args.gamma,
        n_steps=args.n_step,
        train_freq=1,
        gradient_steps=args.num_envs,
        device="cpu",
        **arguments,
    )
    share_batches(model, recording)
    model._n_updates = args.learning_starts - 1  # the scripts count the actor's turns from step 0
    return model


def dqn(recording, patch, kind=sb3.DQN, **policy):
    args, policy_name, envs = recording.args, "MlpPolicy", None
    policy["net_arch"] = [args.hidden_size] * 2
    if hasattr(args, "screen_size"):
        policy_name, envs = "CnnPolicy", played_back(recording, ClipRewardEnv)
        policy = {"net_arch": [], "features_extractor_kwargs": {"features_dim": args.hidden_size}}
    model = make_model(
        kind,
        recording,
        policy_name,
        envs,
        learning_rate=lambda remaining: args.learning_rate * (remaining + args.num_envs / args.total_timesteps),
        tau=args.tau,
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        exploration_fraction=args.exploration_fraction,
        max_grad_norm=math.inf,
        policy_kwargs=policy,
    )
    patch.setattr(F, "smooth_l1_loss", F.mse_loss)
    model._n_calls = -1  # the peer moves its target before a step's updates, and the script after them
    model.exploration_rate = args.start_e

    def explore(*_):
        """The peer would toss one coin for all envs, and play at random until it starts to learn."""
        explores = recording.draw("rand", args.num_envs).numpy() < model.exploration_rate
        best, _ = model.predict(model._last_obs, deterministic=True)
        return 2 * (np.where(explores, recording.draw("randint_like", args.num_envs), best),)

    model._sample_action = explore
    online, target = model.policy.children()
    return Peer(model, parameters(agent=online, target_network=target))


def qrdqn(recording, patch):
    args = recording.args
    policy = {"n_quantiles": args.n_quantiles}
    return dqn(recording, patch, sb3_contrib.QRDQN, **policy)


def rows_of(recording, function):
    """The numbers that the script drew for its actions, env by env."""
    shape = recording.args.num_envs, *recording.envs.action_space.shape
    return (row.numpy() for drawn in recording.draws[function, shape] for row in drawn)


def share_random_play(model, recording, patch):
    space, uniform = model.action_space, rows_of(recording, "rand")
    patch.setattr(space, "sample", lambda: space.low + next(uniform) * (space.high - space.low))


def deterministic_model(kind, recording, patch, **arguments):
    args, shape = recording.args, recording.envs.action_space.shape
    model = make_model(
        kind,
        recording,
        learning_rate=args.learning_rate,
        tau=args.tau,
        action_noise=NormalActionNoise(np.zeros(shape), np.full(shape, args.exploration_noise)),
        policy_kwargs={"net_arch": [args.hidden_size] * 2},
        **arguments,
    )
    share_random_play(model, recording, patch)
    normal = rows_of(recording, "randn_like")

    def action_noise(mean, std):
        """The peer would add noise to its random actions too."""
        return mean + std * next(normal) if model.num_timesteps >= args.learning_starts else mean

    patch.setattr(np.random, "normal", action_noise)
    return model


def parameters(**networks):
    return {name: [*network.parameters()] for name, network in networks.items()}


def ddpg(recording, patch):
    model = deterministic_model(sb3.DDPG, recording, patch)
    targets = parameters(target_actor=model.actor_target, target_critic=model.critic_target)
    return Peer(model, parameters(agent=model.actor, critic=model.critic) | targets)


def td3(recording, patch):
    args = recording.args
    smoothing = {"target_policy_noise": args.policy_noise, "target_noise_clip": args.noise_clip}
    model = deterministic_model(sb3.TD3, recording, patch, policy_delay=args.policy_frequency, **smoothing)
    patch.setattr(torch.Tensor, "normal_", lambda x, mean, std: mean + std * recording.draw("randn_like", *x.shape))
    targets = parameters(target_actor=model.actor_target, target_critics=model.critic_target)
    return Peer(model, parameters(agent=model.actor, critics=model.critic) | targets)


def use_exact_slope(distribution):
    """The peer adds 1e-6 to the slope 1 - tanh²u, which would round to 0 in 32 bits."""
    log_prob, distribution.epsilon = distribution.log_prob, 0
    distribution.log_prob = lambda _, u: log_prob(u.double().tanh(), u)


def soft_peer(kind, recording, patch, **arguments):
    model = make_model(kind, recording, ent_coef=f"auto_{recording.args.alpha}", **arguments)
    share_random_play(model, recording, patch)
    patch.setattr(Normal, "rsample", lambda x: x.loc + x.scale * recording.draw("randn_like", *x.loc.shape))
    actor = model.actor
    use_exact_slope(actor.action_dist)
    head = actor.mu.weight, actor.log_std.weight, actor.mu.bias, actor.log_std.bias
    weights = {"agent": [*actor.latent_pi.parameters(), *head], "log_alpha": [model.log_ent_coef]}
    return Peer(model, weights | parameters(critics=model.critic))


def with_targets(peer, recording):
    """These peers draw the actor's noise before the target's, and the scripts after it."""
    key = "randn_like", (recording.args.batch_size, *recording.envs.action_space.shape)
    drawn = recording.draws[key]
    recording.draws[key] = deque(drawn[index ^ 1] for index in range(len(drawn)))
    return Peer(peer.model, peer.weights | parameters(targets=peer.model.critic_target))


def with_our_loss_scales(peer):
    """The peer halves the critics' loss, and its temperature's loss has log α where the scripts have α."""
    log_alpha = peer.model.log_ent_coef
    log_alpha.register_hook(lambda gradient: gradient * log_alpha.detach().exp())
    critic_parameters = peer.weights["critics"]

    def double(*_):
        for parameter in critic_parameters:
            parameter.grad *= 2

    peer.model.critic.optimizer.register_step_pre_hook(double)
    return peer


def sac(recording, patch):
    args = recording.args
    policy = {"net_arch": [args.hidden_size] * 2}
    peer = soft_peer(sb3.SAC, recording, patch, learning_rate=args.q_lr, tau=args.tau, policy_kwargs=policy)
    return with_our_loss_scales(with_targets(peer, recording))


def widths(args):
    return {"pi": [args.hidden_size] * 2, "qf": [args.critic_hidden_size] * 2}


def tqc(recording, patch):
    args = recording.args
    arguments = {
        "learning_rate": args.learning_rate,
        "tau": args.tau,
        "top_quantiles_to_drop_per_net": args.dropped_quantiles,
        "policy_kwargs": {"net_arch": widths(args), "n_critics": args.n_critics, "n_quantiles": args.n_quantiles},
    }
    return with_targets(soft_peer(sb3_contrib.TQC, recording, patch, **arguments), recording)


def use_plain_variance(patch):
    """The peer divides a batch's variance by n - 1."""
    patch.setattr(torch.Tensor, "var", lambda x, dim: torch.var(x, dim, correction=0))


def crossq(recording, patch):
    args = recording.args
    use_plain_variance(patch)
    policy = {"net_arch": widths(args), "batch_norm_momentum": args.renorm_momentum}
    arguments = {"learning_rate": args.q_lr, "policy_delay": args.policy_frequency, "policy_kwargs": policy}
    return with_our_loss_scales(soft_peer(sb3_contrib.CrossQ, recording, patch, **arguments))


NO_ENDING = {"ending ignored": ("gamma * ~steps.terminated[-1]", "gamma + 0 * reward")}
NO_BOOTSTRAP = {"time limit as an ending": ("~steps.terminated[-1]", "~(steps.terminated | steps.truncated)[-1]")}
UNDISCOUNTED = {"undiscounted sum": ("gamma * reward * goes_on", "reward * goes_on")}
LARGER_CRITIC = {"larger critic": ("next_q.amin(0)", "next_q.amax(0)")}
CASES = [
    Case("dqn", DQN | CARTPOLE, dqn, NO_ENDING | {"no target": ("target_network(batch.", "agent(batch.")}),
    Case("dqn", DQN | CARTPOLE | {"n_step": 3}, dqn, UNDISCOUNTED, variant="3-step"),
    Case(
        "dqn_atari",
        DQN | ASTERIX | {"learning_rate": 3e-4, "batch_size": 8},
        dqn,
        {"raw rewards": ("step.reward.sign()", "step.reward")},
    ),
    Case(
        "qrdqn",
        DQN | CARTPOLE | {"n_quantiles": 5},
        qrdqn,
        NO_ENDING
        | {"levels reversed": ("y < theta", "y > theta")}
        | {"mean over the quantiles": (".sum(1).mean()", ".mean()")},
    ),
    Case("ddpg_continuous_action", DDPG, ddpg, NO_BOOTSTRAP | {"no target": ("target_actor(batch.", "agent(batch.")}),
    Case(
        "td3_continuous_action",
        TD3,
        td3,
        LARGER_CRITIC | {"unclipped noise": (".clamp(-noise_clip, noise_clip)", "")},
    ),
    Case(
        "sac_continuous_action",
        SAC,
        sac,
        NO_ENDING
        | LARGER_CRITIC
        | {"no slope of tanh": ("gaussian_log_prob - log_slope", "gaussian_log_prob")}
        | {"stores the env's action": ("._replace(action=action)", "")},
    ),
    Case("sac_continuous_action", SAC | {"n_step": 3}, sac, UNDISCOUNTED, variant="3-step"),
    Case("tqc_continuous_action", TQC, tqc, {"too few dropped": ("critics * (quantiles - dropped)", "-dropped")}),
    Case(
        "crossq_continuous_action",
        CROSSQ,
        crossq,
        {"gradient through the target": ("next_q.detach()", "next_q"), "actor in eval mode": ("agent.train()", "pass")},
    ),
]


@each_case(CASES)
def test_the_peer_learns_the_same_weights(case):
    assert_agrees(case)


@each_mistake(CASES)
def test_a_planted_mistake_shows(case, mistake):
    assert_mistake_shows(case, mistake)


def test_after_its_warm_up_batch_renormalisation_is_the_peers_where_epsilon_is_negligible(monkeypatch):
    """The two layers add ε in different places, so the run above ends within the warm-up."""
    use_plain_variance(monkeypatch)
    ours, theirs = BatchRenorm(4, momentum=0.3, warmup=3), BatchRenorm1d(4, momentum=0.3, warmup_steps=2)
    generator = torch.Generator().manual_seed(0)
    # The jumps in scale and in mean reach both limits of r, and the limit of d.
    for scale, mean in [(100, 0), (100, 0), (100, 0), (120, 30), (900, 0), (50, 0), (400, 5000), (400, 1500)]:
        x = (mean + scale * torch.randn(32, 4, generator=generator)).requires_grad_()
        weights = torch.randn(32, 4, generator=generator)
        outputs = ours(x), theirs(x)
        gradients = [scale * torch.autograd.grad((weights * output).sum(), x)[0] for output in outputs]
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


def test_tqcs_defaults_are_sb3_contribs():
    ours, theirs = tqc_continuous_action.Args(), sb3_contrib.TQC("MlpPolicy", "Pendulum-v1", device="cpu")
    for name in ("learning_rate", "buffer_size", "batch_size", "tau", "gamma"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert (ours.n_step, ours.dropped_quantiles) == (theirs.n_steps, theirs.top_quantiles_to_drop_per_net)
    assert (ours.n_critics, ours.n_quantiles) == (theirs.critic.n_critics, theirs.critic.n_quantiles)
    assert [ours.hidden_size] * 2 == [ours.critic_hidden_size] * ours.critic_layers == theirs.policy.net_arch
