"""Numbers in reports, with the digits that their uncertainty deserves."""

import math

# Outside this range of decimal exponents, a number is written with a power of ten.
PLAIN_EXPONENTS = range(-4, 7)
SIGN_AND_DIGITS, SUPERSCRIPTS = "-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"


def with_margin(
    value: float, margin: float | None, *, percent: bool = False, signed: bool = False, is_score: bool = False
) -> str:
    """As in "0.52 ± 0.03" or "97.4 ± 0.3%". The value is rounded at the margin's last digit.

    The margin keeps two digits if it begins with 1 or 2, and otherwise one, so rounding moves it by at most
    a sixth. Without a finite and positive margin, the value stands alone, with three digits.
    Two seeds give very wide margins, so a percentage keeps its units, and a score that would be left with
    under two digits gets one more.
    """
    factor, unit = (100, "%") if percent else (1, "")
    if margin is None or not 0 < margin < math.inf or not math.isfinite(value):
        return significant(factor * value, 3, signed=signed) + (unit if math.isfinite(value) else "")
    value, margin = factor * value, factor * margin
    place = _last_place(margin)
    if is_score and abs(value) < 10.0 ** (place + 1):
        place = min(place, _exponent(margin) - 1)
    if percent:
        place = min(place, 0)
    if (power := _exponent(max(abs(value), margin))) in PLAIN_EXPONENTS:
        return f"{_rounded(value, place, signed)} ± {_rounded(margin, place)}{unit}"
    value, margin, place = value / 10.0**power, margin / 10.0**power, place - power
    return f"({_rounded(value, place, signed)} ± {_rounded(margin, place)}){_power_of_ten(power)}{unit}"


def to_margin(value: float, margin: float) -> str:
    """The value alone, rounded as `with_margin` would. It suits the ends of an uneven interval."""
    return _rounded(value, _last_place(margin)) if 0 < margin < math.inf else significant(value, 3)


def significant(value: float, digits: int = 2, *, signed: bool = False) -> str:
    """A number whose uncertainty is not known, such as one run's result, as in "380" or "4.4×10⁻⁷"."""
    if math.isnan(value):
        return "undefined"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    if value == 0:
        return "0"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if int(exponent) in PLAIN_EXPONENTS:
        return _rounded(value, int(exponent) + 1 - digits, signed)
    return _rounded(float(mantissa), 1 - digits, signed) + _power_of_ten(int(exponent))


def share(value: float, *, percent: bool = False) -> str:
    """To a thousandth, as in "86.4%". Above 0.99, the distance from 1 keeps two digits, as in "99.83%"."""
    if not math.isfinite(value):
        return significant(value)
    place = max(_exponent(round(1 - value, 9)) - 1, -6) if 0.99 < value < 1 - 1e-9 else -3
    return _rounded(100 * value, place + 2) + "%" if percent else _rounded(value, place)


def _last_place(margin: float) -> int:
    leading, exponent = f"{margin:.1e}".split("e")
    return int(exponent) - (float(leading) < 3)


def _exponent(value: float) -> int:
    return math.floor(math.log10(value))


def _rounded(value: float, place: int, signed: bool = False) -> str:
    """To the nearest multiple of 10^place."""
    return f"{round(float(value), -place):{'+' if signed else ''}z,.{max(0, -place)}f}".replace("-", "−")


def _power_of_ten(exponent: int) -> str:
    return "×10" + str(exponent).translate(str.maketrans(SIGN_AND_DIGITS, SUPERSCRIPTS))
