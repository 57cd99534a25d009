"""A game of your own: four in a row, on a board of five by five.

python examples/own_game.py --dir runs/four
deadreckon play runs/four --env examples.own_game:FourInARow
"""

import argparse

import numpy as np

import deadreckon as dr

CELLS = np.arange(25).reshape(5, 5)
SQUARES = [CELLS[row : row + 4, column : column + 4] for row in (0, 1) for column in (0, 1)]
LINES = np.array([line for s in SQUARES for line in (*s, *s.T, s.diagonal(), s[::-1].diagonal())])


class FourInARow(dr.games.Game):
    """A state is the board: 1 for a stone of player 0, -1 for one of player 1, or 0."""

    actions = 25

    def start(self):
        return np.zeros(25, int)

    def player(self, board):
        return int(board.sum())

    def legal(self, board):
        return np.flatnonzero(board == 0)

    def step(self, board, cell):
        return np.where(CELLS.ravel() == cell, 1 - 2 * self.player(board), board)

    def result(self, board):
        totals = board[LINES].sum(1)
        return 1 if 4 in totals else -1 if -4 in totals else 0 if board.all() else None

    def observe(self, board):
        mine = board.reshape(5, 5) * (1 - 2 * self.player(board))
        return [mine > 0, mine < 0]

    def symmetries(self, observation, policy):
        for planes, cells in ((observation, CELLS), (observation[..., ::-1], CELLS[:, ::-1])):
            for turns in range(4):
                yield np.rot90(planes, turns, (1, 2)), policy[np.rot90(cells, turns).ravel()]

    def render(self, board):
        marks = np.choose(board + 1, ["o", CELLS.ravel().astype(str), "x"]).reshape(5, 5)
        return "\n".join("".join(f"{mark:>3}" for mark in row) for row in marks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/four")
    parser.add_argument("--smoke", action="store_true", help="a run of seconds")
    options = parser.parse_args()
    dr.train_agent("alphazero", env=FourInARow, smoke=options.smoke, folder=options.dir)
