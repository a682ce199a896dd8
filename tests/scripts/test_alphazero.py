import math
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmark.checks import games as checks
from cleanrl import alphazero
from cleanrl.alphazero import Args, assess_with, completed_values, halving_plan, search, searching_player
from cleanrl.runtime import BadInput, make_game, match_points, observe_positions, parse, playout_player
from cleanrl.tools.evaluate import Options, evaluate
from cleanrl.tools.loading import load_run
from tests.games import Encore, Nim
from tests.support import checkpoint_of, run_process, scalars_of, script_command, train_tiny, train_with


def knowing_nothing(positions):
    is_legal = observe_positions(positions)[:, -positions[0].num_moves :] > 0
    return np.where(is_legal, 0, -1e30), np.zeros(len(positions))


def start_of(name):
    return make_game(Args(env_id=f"openspiel/{name}")).start


def test_an_unvisited_move_gets_the_mixed_value():
    logits, visits, totals = np.log([[0.2, 0.6, 0.2]]), np.array([[2, 1, 0]]), np.array([[2.0, -1, 0]])
    # The prior weighs q = 1 and q = -1 as 1 to 3, so v_mix = (0.5 + 3 · -0.5) / 4.
    assert completed_values(logits, np.array([0.5]), visits, totals)[0] == pytest.approx([1, -1, -0.25])
    assert completed_values(logits, np.array([0.5]), 0 * visits, 0 * totals)[0] == pytest.approx([0.5] * 3)


def test_values_are_stretched_to_one_and_weighed_by_the_most_visits():
    improved = alphazero.improved_logits(
        np.array([[1.0, 0, 0]]), np.array([[0.2, 0.4, 0.3]]), np.array([[1, 10, 0]]), Args()
    )
    assert improved[0] == pytest.approx([1, 6, 3])


@pytest.mark.parametrize(
    ("moves", "simulations", "plan"),
    [
        (4, 16, [0] * 4 + [1] * 4 + [2, 2, 3, 3, 4, 4, 5, 5]),
        (8, 14, [0] * 8 + [1] * 4 + [2, 2]),
        (1, 3, [0, 1, 2]),
        (7, 2, [0, 0]),
    ],
)
def test_each_round_halves_the_moves_and_doubles_their_visits(moves, simulations, plan):
    assert halving_plan(moves, simulations) == plan


def test_with_equal_values_the_search_samples_the_networks_policy():
    def assess(positions):
        return np.log([[0.7, 0.2, 0.1]] * len(positions)), np.zeros(len(positions))

    gumbel = np.random.default_rng(0).gumbel(size=(2000, 3))
    moves, policy = search([Nim()] * 2000, assess, Args(simulations=2), gumbel)
    assert np.bincount(moves) / 2000 == pytest.approx([0.7, 0.2, 0.1], abs=0.03)
    assert policy[0] == pytest.approx([0.7, 0.2, 0.1])


@pytest.mark.parametrize("start", [Nim(7), Nim(7, turn=1), Encore(6)], ids=["first", "second", "moves-twice"])
def test_a_long_search_alone_solves_a_small_game_for_either_player(start):
    player = searching_player(knowing_nothing, Args(simulations=100))
    assert checks.count_mistakes(player, checks.solved_by_minimax(start)) == 0


def test_a_game_is_searched_alike_alone_and_in_a_batch():
    solved = checks.solved_by_minimax(start_of("tic_tac_toe"))
    assert len(solved) == 4520
    positions, args = [position for position, _ in solved[::500]], Args(simulations=20)
    _, together = search(positions, knowing_nothing, args)
    assert together == pytest.approx(np.concatenate([search([one], knowing_nothing, args)[1] for one in positions]))
    assert not together[observe_positions(positions)[:, -9:] == 0].any()


def test_the_loss_takes_no_value_from_an_unfinished_game():
    logits, policy = torch.tensor([[0, 0, -1e30]] * 2), torch.tensor([[0.5, 0.5, 0]] * 2)
    loss, _ = alphazero.alphazero_loss(logits, torch.tensor([0.5, 0.9]), policy, -torch.ones(2), torch.tensor([1, 0]))
    assert loss == pytest.approx(math.log(2) + 0.5 * 1.5**2 / 2)


def test_a_mirrored_example_is_the_mirrored_game():
    game = make_game(args := Args(env_id="openspiel/connect_four"))
    left = right = game.start
    for column in [0] * 6 + [2]:
        left, right = left.after(column), right.after(6 - column)
    agent, obs = alphazero.Agent(game.observation_space, game.action_space, args), observe_positions([left, left])
    obs, policy = alphazero.half_mirrored(agent, torch.from_numpy(obs), torch.eye(7)[[1, 1]])
    assert obs.tolist() == observe_positions([right, left]).tolist()
    assert policy.argmax(-1).tolist() == [5, 1]


def test_every_stored_position_gets_the_result_of_its_own_game():
    folder = train_tiny("alphazero", env_id="tests.games:Nim", total_timesteps=100)
    examples = {name: rows[:50] for name, rows in checkpoint_of(folder)["parts"]["examples"].items()}
    for game in range(2):
        result = None
        for row in reversed(range(50)):
            sticks, player = examples["obs"][row, game, :11].argmax(), examples["obs"][row, game, 11]
            if sticks == 1 and row < 49:  # the only move wins
                assert examples["result"][row, game] == 1 - 2 * player
            is_same_game = row < 49 and sticks > 3
            assert not is_same_game or (examples["result"][row, game] == result or not examples["is_over"][row, game])
            result = examples["result"][row, game]
    assert examples["is_over"][:40].all()


@pytest.fixture(scope="module")
def nim_run(tmp_path_factory):
    flags = "--total-timesteps 6400 --learning-starts 320 --num-envs 64 --simulations 8 --num-blocks 1 --batch-size 64"
    folder = tmp_path_factory.mktemp("nim") / "run"
    return train_with(
        "alphazero", *flags.split(), "--env-id=tests.games:Nim", "--updates-per-step=1/16", "--run-dir", folder
    )


def test_the_network_alone_learns_a_users_game_and_its_strength_is_logged(nim_run):
    assess = assess_with(load_run(nim_run).agent)
    assert checks.count_mistakes(lambda games: assess(games)[0].argmax(-1), checks.solved_by_minimax(Nim())) == 0
    assert assess([Nim(4), Nim(5), Nim(4, turn=1), Nim(5, turn=1)])[1] == pytest.approx([-1, 1, -1, 1], abs=0.3)
    assert scalars_of(nim_run)["charts/points_against_random"][-1][1] > 0.8
    assert evaluate(Options(str(nim_run), episodes=50, greedy=True, random_episodes=0))["mean"] > 0.7


def test_a_person_plays_in_the_terminal_and_the_run_is_untouched(nim_run, monkeypatch, capsys):
    before = (nim_run / "config.json").read_bytes()
    lost = run_process(script_command("alphazero", "--resume", nim_run, "--play", "second"), input="7\n" + "0\n" * 5)
    assert (lost.returncode, lost.stdout.splitlines()[-1]) == (0, "The agent wins."), lost.stderr
    assert "Type one of 0, 1, 2." in lost.stdout
    monkeypatch.setattr("builtins.input", lambda prompt: str(capsys.readouterr().out.count("|") % 4 - 1))
    alphazero.play_a_person(parse(Args, ["--resume", str(nim_run), "--play", "first"]))
    assert capsys.readouterr().out.endswith("You win.\n")
    assert (nim_run / "config.json").read_bytes() == before


def test_a_match_gives_both_sides_and_half_a_point_for_a_draw():
    def perfect(positions):
        return [max(position.sticks % 4 - 1, 0) for position in positions]

    assert match_points(Nim(), perfect, perfect, pairs=5) == 0.5
    start = start_of("tic_tac_toe")
    assert match_points(start, playout_player(20, 0), playout_player(0, 0), pairs=10) > 0.8
    assert match_points(start, checks.mcts_player(start, 1000), checks.mcts_player(start, 1000), 1, 0) == 0.5


def test_the_solved_positions_of_connect_four_suit_openspiels_rules():
    solved = checks.solved_in_file(start_of("connect_four"))
    assert len(solved) == 500
    for position, best in solved:
        assert best < set(position.legal_moves())
        assert best >= {move for move in position.legal_moves() if position.after(move).result()}


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        ("alphazero", {"env_id": "openspiel/conect_four"}, "Did you mean connect_four"),
        ("alphazero", {"env_id": "openspiel/backgammon"}, "no chance"),
        ("alphazero", {"env_id": "openspiel/phantom_ttt"}, "nothing hidden"),
        ("alphazero", {"env_id": "openspiel/connect_four", "env_kwargs": {"row": 5}}, "Did you mean rows"),
        ("alphazero", {"env_id": "CartPole-v1"}, "no game for two"),
        ("alphazero", {"env_id": "tests.games:Careless"}, "must return a new position"),
        ("alphazero", {"mirror": True}, "one move for each column"),
        ("alphazero", {"buffer_size": 30}, "need a --buffer-size of 36"),
        ("ppo", {"env_id": "openspiel/tic_tac_toe"}, "Use alphazero.py"),
        ("dqn", {"env_id": "tests.games:Nim"}, "Use alphazero.py"),
    ],
)
def test_what_cannot_be_searched_is_refused(script, settings, message):
    with pytest.raises(BadInput, match=message):
        train_tiny(script, **settings)
    assert not Path("runs").exists()
