"""What one kind of try is likely to gain on a gap, going by the earlier ones.

A try stops when it breaks its image, so a break only shows that it could gain at least the gap. This is
the censoring of survival analysis, and the estimate is Kaplan and Meier's, on a grid and with a prior.
"""

import numpy as np

_GRID = np.geomspace(1e-5, 1e3, 65)
# A pair's earlier tries put it in a stage, from 0, 1, 3, 7 and so on. Each stage has an estimate of its own.
_STAGES = 7
# The prior counts as so many tries at each size of gain, and its tail falls by this power.
_PRIOR_TRIES, _TAIL = 4.0, 2.0
_FADING = 0.8  # the weight that earlier results keep at each new batch of them


class Gains:
    def __init__(self, typical: float) -> None:
        reached = 1 / (1 + (_GRID / typical) ** _TAIL)
        self._prior = reached / np.append(1, reached[:-1])
        # For each stage and size: the tries seen to set out for it from the size below, and to pass it.
        self._set_out, self._passed = np.zeros((2, _STAGES, len(_GRID)))

    def odds(self, gaps: np.ndarray, tries: np.ndarray) -> np.ndarray:
        """The chance that a try closes each gap, which is positive, after so many earlier tries."""
        stages, steps, logs = _stage(tries), self._prior, np.zeros(len(gaps))
        for stage in range(stages.max(initial=0) + 1):
            steps = (self._passed[stage] + _PRIOR_TRIES * steps) / (self._set_out[stage] + _PRIOR_TRIES)
            own = stages == stage
            logs[own] = np.interp(np.log(gaps[own].clip(_GRID[0])), np.log(_GRID), np.cumsum(np.log(steps)))
            # The next stage inherits the sizes of gain. Of n like tries, the last is best one time in n.
            steps[0] = 1 / 2 ** (stage + 1)
        # Within a stage, the odds go on falling.
        return np.exp(logs) * np.sqrt(2.0**stages / (1 + tries))

    def learn(self, gains: np.ndarray, broke: np.ndarray, tries: np.ndarray) -> None:
        """Takes in some tries' gains. Where one `broke` its image, its gain is the gap that it closed."""
        passed, stages = gains[:, None] >= _GRID, _stage(tries)
        set_out = np.where(broke[:, None], passed, gains[:, None].clip(0) >= np.append(0, _GRID[:-1]))
        for stage in np.unique(stages):
            self._passed[stage] = _FADING * self._passed[stage] + passed[stages == stage].sum(axis=0)
            self._set_out[stage] = _FADING * self._set_out[stage] + set_out[stages == stage].sum(axis=0)


def _stage(tries: np.ndarray) -> np.ndarray:
    return np.minimum(np.log2(1 + tries).astype(int), _STAGES - 1)
