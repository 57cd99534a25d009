"""What each member of the MuZero family learns with its tuned settings, on test starts."""

import argparse
import tempfile

import numpy as np
import pyspiel
from harness import header, row, train

import deadreckon as dr
from deadreckon.train.rollouts import run_episodes

CASES = {
    "efficientzero": "efficientzero",
    "gumbel": "gumbel-muzero",
    "gumbel-4": "gumbel-muzero --search.simulations 4",
    "tic-tac-toe": "gumbel-muzero --env OpenSpiel/tic_tac_toe",
    "connect-four": "gumbel-muzero --env OpenSpiel/connect_four",
    "sampled": "sampled-muzero",
    "stochastic-2048": "stochastic-muzero",
    "muzero-2048": "muzero --env OpenSpiel/2048",
    "efficientzero-breakout": "efficientzero --env MinAtar/Breakout-v1",
    "dqn-breakout": "dqn --env MinAtar/Breakout-v1 --steps 50000",
    # The same, with its schedules fitted to so short a run, and with more updates than the above.
    "fitted-dqn-breakout": "dqn --env MinAtar/Breakout-v1 --steps 50000 --warmup 1000 "
    "--epsilon-steps 8000 --updates-per-step 0.2 --lr-updates 9800",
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


class RandomPlay:
    def act(self, situation, memory, rng):
        return (rng.random(situation.legal.shape) + situation.legal).argmax(1), None


def notes(case, summary, folder):
    if case == "tic-tac-toe":
        policy = dr.load_policy(folder)
        lost = [losses_at_tic_tac_toe(policy, side, rate) for rate in (0, 0.3) for side in (0, 1)]
        return f"losses as X and O: {lost[:2]} to perfect play, {lost[2:]} to erring play"
    if case.endswith("2048"):
        random = run_episodes(
            RandomPlay(), "OpenSpiel/2048", 500, split="test", seed=0, limit=10_000
        )
        return f"{summary['score'] / random.returns.mean():.2f}x random play"
    return "; ".join(f"{key} {value}" for key, value in summary.items() if "against" in key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    header("Case", "Seed", "Steps", "Score", "CPU-s", "")
    for case in options.cases:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                flags = *CASES[case].split(), "--seed", seed, "--eval-every", 0, "--no-video"
                summary, cost = train(*flags, folder=folder)
                cells = summary["steps"], summary["score"], cost.cpu_seconds
                row(case, seed, *cells, notes(case, summary, folder))
