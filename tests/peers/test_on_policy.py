"""PPO, A2C and TRPO against Stable-Baselines3 and sb3-contrib. Each change to a peer is on the algorithm's page."""

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.distributions import Categorical, Normal

from tests.peers.comparing import (
    ASTERIX,
    CARTPOLE,
    HOPPER,
    TAXI,
    Case,
    Peer,
    assert_agrees,
    assert_mistake_shows,
    each_case,
    each_mistake,
    played_back,
)

# No two coefficients are equal, so that one used in another's place shows.
A2C = {
    "total_timesteps": 192,
    "num_envs": 4,
    "num_steps": 16,
    "hidden_size": 16,
    "learning_rate": 3e-3,
    "gamma": 0.97,
    "gae_lambda": 0.9,
    "norm_adv": True,
    "ent_coef": 0.02,
    "vf_coef": 0.6,
    "max_grad_norm": 0.7,
    "norm_obs": False,
}
PPO = A2C | {"num_minibatches": 2, "update_epochs": 3, "clip_coef": 0.01, "clip_vloss": False}
TRPO = {name: value for name, value in PPO.items() if not name.endswith(("coef", "adv", "norm", "vloss"))}
RAW_REWARDS = {"norm_reward": False}


def share_action_noise(recording, patch):
    def choose(distribution, sample_shape=()):
        uniform = recording.draw("rand_like", *distribution.logits.shape)
        return (distribution.logits - (-uniform.log()).log()).argmax(-1)

    def perturb(distribution, sample_shape=()):
        return distribution.loc + distribution.scale * recording.draw("randn_like", *distribution.loc.shape)

    patch.setattr(Categorical, "sample", choose)
    patch.setattr(Normal, "rsample", perturb)


def share_minibatches(model, recording, whole_envs):
    """The peer keeps a rollout env by env, and the scripts step by step."""
    args, get_samples = recording.args, model.rollout_buffer._get_samples
    their_rows = np.arange(args.batch_size).reshape(args.num_envs, args.num_steps)
    their_rows = their_rows if whole_envs else their_rows.T.flatten()
    orders = recording.draws["randperm", (len(their_rows),)]
    minibatches = (their_rows[part.numpy()].flatten() for order in orders for part in order.chunk(args.num_minibatches))
    model.rollout_buffer._get_samples = lambda _, *others: get_samples(next(minibatches), *others)


def shared_arguments(recording, **policy):
    args = recording.args

    def learning_rate(remaining):
        """The peer reads its schedule after a rollout, and the scripts before it."""
        return args.learning_rate * (remaining + args.batch_size / args.total_timesteps)

    if isinstance(recording.envs.action_space, gym.spaces.Box):
        policy["log_std_init"] = np.log(args.initial_std)
    return {
        "n_steps": args.num_steps,
        "learning_rate": learning_rate,
        "gamma": args.gamma,
        "gae_lambda": args.gae_lambda,
        "normalize_advantage": args.norm_adv,
        "ent_coef": args.ent_coef,
        "vf_coef": args.vf_coef / 2,  # the scripts halve the squared error
        "max_grad_norm": args.max_grad_norm,
        "policy_kwargs": {"net_arch": [args.hidden_size] * 2} | policy,
        "device": "cpu",
    }


def make_ppo(kind, policy_name, envs, recording, patch, **policy):
    args = recording.args
    model = kind(
        policy_name,
        envs,
        batch_size=args.batch_size // args.num_minibatches,
        n_epochs=args.update_epochs,
        clip_range=args.clip_coef,
        **shared_arguments(recording, **policy),
    )
    share_action_noise(recording, patch)
    share_minibatches(model, recording, whole_envs=kind is sb3_contrib.RecurrentPPO)
    return model


def with_weights(model, memory=()):
    policy, hidden = model.policy, model.policy.mlp_extractor
    log_std = [policy.log_std] if hasattr(policy, "log_std") else []
    heads = nn.ModuleList([hidden.policy_net, policy.action_net, hidden.value_net, policy.value_net])
    return Peer(model, {"agent": [*log_std, *policy.features_extractor.parameters(), *memory, *heads.parameters()]})


def with_scaled_rewards(recording):
    scale = getattr(recording.args, "reward_scale", 1)
    return played_back(recording, lambda env: gym.wrappers.TransformReward(env, lambda reward: scale * reward))


def nature_cnn(args):
    return {"net_arch": [], "features_extractor_kwargs": {"features_dim": args.hidden_size}}


def ppo(recording, patch):
    return with_weights(make_ppo(sb3.PPO, "MlpPolicy", with_scaled_rewards(recording), recording, patch))


def ppo_on_pixels(recording, patch):
    envs = played_back(recording, ClipRewardEnv)
    return with_weights(make_ppo(sb3.PPO, "CnnPolicy", envs, recording, patch, **nature_cnn(recording.args)))


class MaskApart(gym.ObservationWrapper):
    """The script's observations end with the mask, which the peer asks the env for."""

    def __init__(self, env):
        super().__init__(env)
        self.size = env.observation_space.shape[0] - env.action_space.n
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.size,))

    def observation(self, obs):
        return obs[: self.size]

    def action_masks(self):
        return self.unwrapped.obs[self.size :] > 0


def masked_ppo(recording, patch):
    envs = played_back(recording, MaskApart)
    return with_weights(make_ppo(sb3_contrib.MaskablePPO, "MlpPolicy", envs, recording, patch))


class WithLastAction(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.one_hot = np.eye(env.action_space.n, dtype=np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + len(self.one_hot),))

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return np.concatenate([obs, 0 * self.one_hot[0]]), info

    def step(self, action):
        obs, *outcome = self.env.step(action)
        return np.concatenate([obs, self.one_hot[action]]), *outcome


class OneLayer(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim):
        super().__init__(observation_space, features_dim)
        self.layer = nn.Linear(observation_space.shape[0], features_dim)

    def forward(self, obs):
        return self.layer(obs).relu()


def with_one_lstm(model):
    """The peer's own shared LSTM gets no gradient from the critic, and PyTorch's LSTM has a second bias."""
    lstm = model.policy.lstm_critic = model.policy.lstm_actor
    lstm.bias_hh_l0.requires_grad_(False).zero_()
    return with_weights(model, memory=[lstm.weight_ih_l0, lstm.bias_ih_l0, lstm.weight_hh_l0])


def recurrent_ppo(recording, patch):
    args, envs = recording.args, played_back(recording, WithLastAction)
    policy = {
        "net_arch": [args.hidden_size],
        "lstm_hidden_size": args.lstm_size,
        "features_extractor_class": OneLayer,
        "features_extractor_kwargs": {"features_dim": args.hidden_size},
    }
    return with_one_lstm(make_ppo(sb3_contrib.RecurrentPPO, "MlpLstmPolicy", envs, recording, patch, **policy))


def recurrent_ppo_on_pixels(recording, patch):
    args, envs = recording.args, played_back(recording, ClipRewardEnv)
    policy = nature_cnn(args) | {"lstm_hidden_size": args.lstm_size}
    return with_one_lstm(make_ppo(sb3_contrib.RecurrentPPO, "CnnLstmPolicy", envs, recording, patch, **policy))


def a2c_on_pixels(recording, patch):
    share_action_noise(recording, patch)
    arguments = shared_arguments(recording, **nature_cnn(recording.args))
    return with_weights(sb3.A2C("CnnPolicy", played_back(recording, ClipRewardEnv), **arguments))


def a2c(recording, patch):
    share_action_noise(recording, patch)
    arguments = shared_arguments(recording, optimizer_class=torch.optim.Adam, optimizer_kwargs={"eps": 1e-5})
    return with_weights(sb3.A2C("MlpPolicy", with_scaled_rewards(recording), **arguments))


def trpo(recording, patch):
    """The peer divides its KL by the action's dimensions."""
    args, (dimensions,) = recording.args, recording.envs.action_space.shape
    model = sb3_contrib.TRPO(
        "MlpPolicy",
        played_back(recording),
        n_steps=args.num_steps,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        policy_kwargs={"net_arch": [args.hidden_size] * 2},
        device="cpu",
        learning_rate=args.learning_rate,
        batch_size=args.batch_size // args.num_minibatches,
        n_critic_updates=args.update_epochs,
        target_kl=args.target_kl / dimensions,
        cg_max_steps=args.cg_steps,
        cg_damping=args.cg_damping / dimensions,
    )
    share_action_noise(recording, patch)
    patch.setattr(torch, "randn_like", torch.zeros_like)  # the peer starts conjugate gradients from a little noise
    kl = sb3_contrib.trpo.trpo.kl_divergence
    patch.setattr(sb3_contrib.trpo.trpo, "kl_divergence", lambda new, old: kl(old, new))
    buffer, get_whole = model.rollout_buffer, model.rollout_buffer._get_samples
    share_minibatches(model, recording, whole_envs=False)
    get_part = buffer._get_samples
    buffer._get_samples = lambda rows: (get_whole if len(rows) == args.batch_size else get_part)(rows)
    return with_weights(model)


NO_BOOTSTRAP = {
    "time limit as an ending": ("~rollout.terminated - value", "~(rollout.terminated | rollout.truncated) - value")
}
NO_ENDING = {"ending ignored": ("next_value * ~rollout.terminated - value", "next_value - value")}
NO_LAMBDA = {"no lambda": ("decays = gamma * gae_lambda *", "decays = gamma *")}
NO_CLIP = {"no clip": ("ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)", "ratio")}
NO_SCHEDULE = {"constant step size": ("set_learning_rate(optimizer, learning_rate)", "pass")}
UNCLIPPED = {"raw rewards": ("step.reward.sign()", "step.reward")}
NO_RESET = {"memory outlives its episode": ("output * goes_on, cell * goes_on", "output, cell")}
CASES = [
    Case(
        "ppo", PPO | CARTPOLE | {"reward_scale": 0.5}, ppo, NO_BOOTSTRAP | NO_ENDING | NO_LAMBDA | NO_CLIP | NO_SCHEDULE
    ),
    Case(
        "ppo_continuous_action",
        PPO | HOPPER | RAW_REWARDS,
        ppo,
        NO_ENDING | {"learns from the clipped action": ("._replace(action=action)", "")},
    ),
    Case(
        "ppo_atari",
        PPO | ASTERIX | {"learning_rate": 1e-3},
        ppo_on_pixels,
        UNCLIPPED | {"lives ignored": (' | envs.info("life_lost")', "")},
    ),
    Case(
        "ppo_multi_input",
        PPO | RAW_REWARDS | TAXI,
        masked_ppo,
        {"no mask in the update": ("torch.where(legal, logits, ILLEGAL_LOGIT)", "logits")},
        has_endings=False,
    ),
    Case(
        "ppo_lstm",
        PPO | CARTPOLE | RAW_REWARDS | {"lstm_size": 8},
        recurrent_ppo,
        NO_RESET,
    ),
    # The peer would forget at a lost life, so here only the time limit ends an episode.
    Case(
        "ppo_atari_lstm",
        PPO | ASTERIX | {"learning_rate": 1e-3, "lstm_size": 8, "terminal_on_life_loss": False},
        recurrent_ppo_on_pixels,
        NO_RESET,
        has_endings=False,
    ),
    Case("a2c_atari", A2C | ASTERIX | {"learning_rate": 1e-4}, a2c_on_pixels, UNCLIPPED),
    Case("a2c", A2C | CARTPOLE, a2c, NO_BOOTSTRAP | NO_LAMBDA),
    Case("a2c_continuous_action", A2C | HOPPER | RAW_REWARDS, a2c, NO_ENDING),
    Case(
        "trpo_continuous_action",
        TRPO | HOPPER | RAW_REWARDS | {"target_kl": 0.3, "cg_steps": 4, "cg_damping": 0.05},
        trpo,
        NO_ENDING
        | {"no damping": (" + args.cg_damping * vector", "")}
        | {"steepest descent": ("residual + (residual @ residual) / error * direction", "residual")}
        | {"no line search": ("if kl < delta and gain > old_gain:", "if True:")},
    ),
]


@each_case(CASES)
def test_the_peer_learns_the_same_weights(case):
    assert_agrees(case)


@each_mistake(CASES)
def test_a_planted_mistake_shows(case, mistake):
    assert_mistake_shows(case, mistake)
