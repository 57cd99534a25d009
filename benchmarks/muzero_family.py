"""What each member of the MuZero family learns, on test starts.

Only the games have settings of their own. Easy tasks get fewer steps than the default.
"""

import argparse
import tempfile

import numpy as np
import pyspiel
from harness import SEEDS, header, row, train

import deadreckon as dr

CLASSIC = {
    "cartpole": "--env CartPole-v1 --steps 20000",
    "mountain-car": "--env MountainCar-v0 --steps 150000",
    "taxi": "--env Taxi-v4 --steps 200000",
    "lunar-lander": "--env LunarLander-v3",
}
CASES = {
    **{
        f"{agent}-{task}": f"{agent} {flags}"
        for agent in ("muzero", "efficientzero")
        for task, flags in CLASSIC.items()
    },
    "sampled-pendulum": "sampled-muzero --env Pendulum-v1 --steps 50000",
    "sampled-lunar-lander": "sampled-muzero --env LunarLanderContinuous-v3",
    "stochastic-frozen-lake": "stochastic-muzero --env FrozenLake-v1",
    "default": "muzero --env CartPole-v1",
    "tic-tac-toe": "gumbel-muzero --env OpenSpiel/tic_tac_toe",
    "connect-four": "gumbel-muzero --env OpenSpiel/connect_four",
    "stochastic-2048": "stochastic-muzero --env OpenSpiel/2048",
    **{
        f"{agent}-{game.lower()}": f"{agent} --env MinAtar/{game}-v1 --steps 500000"
        for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")
        for agent in ("efficientzero", "dqn")
    },
}
TIC_TAC_TOE = pyspiel.load_game("tic_tac_toe")
SOLVED = {}


def minimax(state):
    """The first player's result, if both play perfectly from here."""
    if state.is_terminal():
        return state.returns()[0]
    if (board := str(state)) not in SOLVED:
        results = [minimax(state.child(move)) for move in state.legal_actions()]
        SOLVED[board] = min(results) if state.current_player() else max(results)
    return SOLVED[board]


def losses_at_tic_tac_toe(policy, side, error_rate, games=200):
    """Against a player who draws among the best moves, or at `error_rate` among all."""
    rng, lost = np.random.default_rng(0), 0
    for _ in range(games):
        state = TIC_TAC_TOE.new_initial_state()
        policy.reset()
        while not state.is_terminal():
            if state.current_player() == side:
                state.apply_action(policy.act(state))
                continue
            moves = np.array(state.legal_actions())
            results = np.array([minimax(state.child(move)) for move in moves])
            best = results == (results.max() if side else results.min())
            state.apply_action(rng.choice(moves if rng.random() < error_rate else moves[best]))
        lost += state.returns()[side] < 0
    return lost


def notes(case, summary, folder):
    if case == "tic-tac-toe":
        policy = dr.load_policy(folder)
        lost = [losses_at_tic_tac_toe(policy, side, rate) for rate in (0, 0.3) for side in (0, 1)]
        return f"losses as X and O: {lost[:2]} to perfect play, {lost[2:]} to erring play"
    if case == "connect-four":  # The bot has 1,000 simulations.
        against = {"env": "OpenSpiel/connect_four@mcts", "search": {"simulations": 400}}
        points = (dr.evaluate(folder, episodes=100, **against).score + 1) / 2
        return f"{points:.1%} of the points against MCTS"
    return "; ".join(f"{key} {value}" for key, value in summary.items() if "against" in key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    options = parser.parse_args()
    header("Case", "Seed", "Steps", "Score", "Random play", "CPU-s", "")
    for case in options.cases:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                # A default run needs its validations, to see that it has solved the task.
                unvalidated = [] if case == "default" else ["--eval-every", 0]
                flags = *CASES[case].split(), "--seed", seed, *unvalidated, "--no-video"
                summary, cost = train(*flags, folder=folder)
                cells = (
                    summary.get("stopped_at") or summary["steps"],
                    summary.get("last_score", summary["score"]),
                    summary["random_score"],
                    cost.cpu_seconds,
                )
                row(case, seed, *cells, notes(case, summary, folder))
