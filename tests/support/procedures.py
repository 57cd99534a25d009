"""Small procedure data sets, written to disk in our layout."""

from pathlib import Path

import numpy as np

from deadreckon.data.procedures.synthetic import synthetic


def write_steps(folder, videos=30, split=None):
    """The first synthetic videos as steps.csv and features.npz. `split(index)` names a split."""
    data, folder = synthetic(videos), Path(folder)
    folder.mkdir(exist_ok=True)
    rows = ["video,task,action,start,end,split"] + [
        f"{video.name},{data.tasks[video.task]},{data.actions[step.action]},{step.start},{step.end},"
        + (split(index) if split else "")
        for index, video in enumerate(data.videos)
        for step in video.steps
    ]
    (folder / "steps.csv").write_text("\n".join(rows))
    np.savez(folder / "features.npz", **{video.name: video.load() for video in data.videos})
    return folder
