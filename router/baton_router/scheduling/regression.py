"""Online least squares, for learning how long an engine's work takes."""

_DECAY = 0.99  # the weight that a measurement keeps each time another arrives
_PRIOR_WEIGHT = 0.002  # against the measurements' weight of 1
_DESCENT_ROUNDS = 12
_MAX_MEASUREMENTS_PER_SOLVE = 16


class Regression:
    """Fits `seconds = a*x + b*y + c*z` by least squares on relative error, with no coefficient below zero.

    The traffic may never tell the terms apart, as when all prompts have one length. So the fit is drawn weakly toward
    the shape of a prior, scaled to the speed that is seen. The matrix is written out, as this is on the request path.
    """

    def __init__(self, prior: tuple[float, float, float]) -> None:
        self.coefficients = prior
        self.measurements = 0
        self._prior = prior
        self._next_solve = 1
        # The normal equations: decaying sums of the products of x, y, z and the seconds, s.
        self._xx = self._xy = self._xz = self._yy = self._yz = self._zz = 0.0
        self._xs = self._ys = self._zs = 0.0

    def add(self, x: float, y: float, z: float, seconds: float) -> None:
        # Dividing by the mean of the measured and the predicted time makes the error relative.
        a, b, c = self.coefficients
        scale = (seconds + a * x + b * y + c * z) / 2 if self.measurements else seconds
        if seconds <= 0 or scale <= 0:
            return
        self._accumulate(x / scale, y / scale, z / scale, seconds / scale)
        self.measurements += 1
        if self.measurements >= self._next_solve:
            self._next_solve += min(_MAX_MEASUREMENTS_PER_SOLVE, 1 + self.measurements // 8)
            self._solve()

    def _accumulate(self, x: float, y: float, z: float, seconds: float) -> None:
        self._xx = _DECAY * self._xx + x * x
        self._xy = _DECAY * self._xy + x * y
        self._xz = _DECAY * self._xz + x * z
        self._yy = _DECAY * self._yy + y * y
        self._yz = _DECAY * self._yz + y * z
        self._zz = _DECAY * self._zz + z * z
        self._xs = _DECAY * self._xs + x * seconds
        self._ys = _DECAY * self._ys + y * seconds
        self._zs = _DECAY * self._zs + z * seconds

    def _prior_scale(self) -> float:
        """The multiple of the prior that fits the measurements best."""
        a, b, c = self._prior
        squares = a * a * self._xx + b * b * self._yy + c * c * self._zz
        cross_products = a * b * self._xy + a * c * self._xz + b * c * self._yz
        return (a * self._xs + b * self._ys + c * self._zs) / (squares + 2 * cross_products)

    def _solve(self) -> None:
        """Ridge regression toward the scaled prior, by coordinate descent from the last solution."""
        scale = self._prior_scale()
        prior_a, prior_b, prior_c = self._prior
        if self.measurements == 1:
            self.coefficients = (prior_a * scale, prior_b * scale, prior_c * scale)
        xs = self._xs + _PRIOR_WEIGHT * self._xx * prior_a * scale
        ys = self._ys + _PRIOR_WEIGHT * self._yy * prior_b * scale
        zs = self._zs + _PRIOR_WEIGHT * self._zz * prior_c * scale
        # A term that has always been zero must not divide by zero.
        xx = (1 + _PRIOR_WEIGHT) * self._xx or 1
        yy = (1 + _PRIOR_WEIGHT) * self._yy or 1
        zz = (1 + _PRIOR_WEIGHT) * self._zz or 1
        a, b, c = self.coefficients
        for _ in range(_DESCENT_ROUNDS):
            a = max(0, (xs - self._xy * b - self._xz * c) / xx)
            b = max(0, (ys - self._xy * a - self._yz * c) / yy)
            c = max(0, (zs - self._xz * a - self._yz * b) / zz)
        self.coefficients = (a, b, c)
