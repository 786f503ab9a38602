"""A difference equation's free run, and its derivatives by every weight, forward in time."""

from spirula.ops.codegen import (
    FLOAT64,
    Pointer,
    Value,
    activations,
    constant,
    integer,
    kernel,
    local,
    loop,
    minimum,
    pointer,
    tiles,
    variable,
    when,
)

CURVE = 5  # weights
FORCES = CURVE + 2  # for each step: f's derivatives by those weights, f itself, and its slope
_FORCE, _SLOPE = CURVE, CURVE + 1


def _bend(curve: list[Value], v: Value, forces: Pointer) -> None:
    p, q, r, s, sharpness = curve
    sign, square = activations.tanh(sharpness * v), v * v
    bend = (r + s * v) * (1.0 - sign * sign) * sharpness
    force = square * (p + q * v) + (r + s * v) * sign
    slope = v * (p * 2.0 + q * v * 3.0) + s * sign + bend
    for i, value in enumerate((square, square * v, sign, v * sign, bend * v, force, slope)):
        forces[i] = value


@kernel
def simulate(is_looped: bool, has_jacobian: bool) -> None:
    x, a, b, level, c, curve, start, v, past, forces, jacobian = (
        pointer(FLOAT64) for _ in range(11)
    )
    time, inputs, order = integer("time"), integer("inputs"), integer("order")
    after_b = order + inputs * (order + 1)
    size, lanes = after_b + 1 + (order + CURVE if is_looped else 0) + order, FLOAT64.vector().lanes
    shape = [*(curve[i] for i in range(4)), activations.exp(curve[4])] if is_looped else []

    def differentiate(t: Value, lags: Value) -> None:
        """Each weight's own effect on this step, and then its effect through the earlier ones."""
        row, by_curve = jacobian + t * size, local(FLOAT64, CURVE)
        for at, count in tiles(size, lanes):
            row.store(at, constant(0, FLOAT64.vector()), count)
        row[after_b] = 1.0
        with when(t < order):
            row[size - order + t] = 1.0
        for i in loop(inputs):
            for k in loop(lags + 1):
                row[order + i * (order + 1) + k] = x[(t - k) * inputs + i]
        for j in range(CURVE):
            by_curve[j] = 0.0
        for k in loop(lags):
            row[k] = -past[t - k - 1]
            if is_looped:
                earlier = forces + (t - k - 1) * FORCES
                row[after_b + 1 + k] = earlier[_FORCE]
                for j in range(CURVE):
                    by_curve[j] += c[k] * earlier[j]
        for j in range(CURVE * is_looped):
            row[after_b + 1 + order + j] = by_curve[j]
        for at, count in tiles(size, lanes):
            total = variable(row.load(at, count=count))
            for k in loop(lags - 1, -1, -1):
                gain = c[k] * forces[(t - k - 1) * FORCES + _SLOPE] - a[k] if is_looped else -a[k]
                total += gain * row.load(at - (k + 1) * size, count=count)
            row.store(at, total.get(), count)

    for t in loop(time):
        lags, now = minimum(order, t), variable(level[0])
        with when(t < order):
            now += start[t]
        for i in loop(inputs):
            for k in loop(lags + 1):
                now += b[i * (order + 1) + k] * x[(t - k) * inputs + i]
        for k in loop(lags - 1, -1, -1):  # the newest comes last, as each step waits for it
            now += -a[k] * v[t - k - 1]
            if is_looped:
                now += c[k] * forces[(t - k - 1) * FORCES + _FORCE]
        v[t] = now.get()
        if is_looped:
            _bend(shape, now.get(), forces + t * FORCES)
        if has_jacobian:
            differentiate(t, lags)
