"""Translates each kind of PTX instruction to a C function that carries it out for a warp.

A rule's pattern has to match the whole opcode, so an unknown modifier is refused like an unknown
instruction. In the C, `OPERAND(i)` is the i-th register of the instruction, in the current lane.
"""

import re
from enum import IntEnum

from executor.ptx import UnknownInstruction


class Kind(IntEnum):
    """As in machine.h."""

    PLAIN, BRANCH, RETURN, COLLECTIVE, BARRIER = range(5)


_FLOAT = r"(?P<t>f32|f64|f16|bf16)"
_INTEGER = r"(?P<t>[bsu](?:8|16|32|64))"
_ANY = r"(?P<t>pred|f32|f64|f16|bf16|[bsu](?:8|16|32|64))"
_FLUSH = r"(?P<ftz>\.ftz)?"
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"}
_SYMBOLS |= {"xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RULES = []


def _rule(pattern, kind=Kind.PLAIN):
    """A plain rule gives the C for one lane, and a collective one for the whole warp."""

    def register(write):
        _RULES.append((re.compile(pattern), kind, write))
        return write

    return register


def _bits(t):
    return 1 if t == "pred" else int(re.search(r"\d+", t)[0])


def _is_float(t):
    return "f" in t


def _storage(t):
    """The C type that holds the bits."""
    return f"{'s' if t[0] == 's' else 'u'}{max(_bits(t), 8)}"


def _read(i, t, ftz=None):
    if _is_float(t):
        return f"flushed_{t}({_read(i, t)})" if ftz else f"from_{t}(OPERAND({i}))"
    return f"(OPERAND({i}) & 1)" if t == "pred" else f"({_storage(t)})OPERAND({i})"


def _write(t, value, ftz=None):
    if _is_float(t):
        return f"OPERAND(0) = to_{t}({f'flushed_{t}({value})' if ftz else value});"
    return f"OPERAND(0) = ({_storage(t)})({value});"


def _formula(text, t, ftz=None):
    """`text` names the sources {a}, {b}, {c} and {d}. {f} ends the name of a function of libm."""
    sources = {name: _read(i, t, ftz) for i, name in enumerate("abcd", 1)}
    return _write(t, text.format(**sources, f="" if t == "f64" else "f"), ftz)


for _pattern, _kind in [
    (r"bra(\.uni)?", Kind.BRANCH),
    (r"ret", Kind.RETURN),
    (r"(bar|barrier)\.sync(\.aligned)?", Kind.BARRIER),
    (r"bar\.warp\.sync", Kind.COLLECTIVE),
]:
    _rule(_pattern, _kind)(lambda widths: None)


@_rule(rf"(?:mov|ld\.param(?:::entry)?|cvta\.to\.global)\.{_ANY}")
def _move(widths, t):
    results, sources = widths
    size = _bits(t) // max(widths)
    if results > 1:
        parts = (f"OPERAND({i}) = (u{size})(whole >> {i * size});" for i in range(results))
        return f"u64 whole = OPERAND({results}); {' '.join(parts)}"
    if sources > 1:
        parts = (f"(u64)(u{size})OPERAND({i + 1}) << {i * size}" for i in range(sources))
        return f"OPERAND(0) = {' | '.join(parts)};"
    return "OPERAND(0) = OPERAND(1);"


@_rule(rf"selp\.{_ANY}")
def _select(widths, t):
    return f"OPERAND(0) = {_read(3, 'pred')} ? OPERAND(1) : OPERAND(2);"


@_rule(rf"(?P<op>ld|st)\.(?P<space>global|shared)(?:::cta)?(?:\.v[24])?\.{_ANY}")
def _access(widths, op, space, t):
    count, address = (widths[0], widths[0]) if op == "ld" else (widths[1], 0)
    place = (
        f"warp->{space}(warp, OPERAND({address}) + instruction->offset, {count * _bits(t) // 8})"
    )
    form = "OPERAND({0}) = place[{0}];" if op == "ld" else "place[{0}] = OPERAND({0} + 1);"
    return f"{_storage(t)} *place = {place}; {' '.join(map(form.format, range(count)))}"


@_rule(r"(?P<op>atom|red)\.global\.gpu\.relaxed\.or\.b32")
def _atomic_or(widths, op):
    """Lanes and programs run one after another, so it is atomic as it is."""
    at = int(op == "atom")
    place = f"u32 *place = warp->global(warp, OPERAND({at}) + instruction->offset, 4);"
    keep = "OPERAND(0) = before;" * at
    return f"{place} u32 before = *place; *place |= OPERAND({at + 1}); {keep}"


@_rule(
    r"(?P<op>ld|st)matrix\.sync\.aligned\.m8n8\.x[124](?P<trans>\.trans)?\.shared\.b16",
    Kind.COLLECTIVE,
)
def _matrices(widths, op, trans):
    """Eight lanes give the rows of each 8 x 8 matrix, and every lane holds two of its elements."""
    count, address, first = (widths[0], widths[0], 0) if op == "ld" else (widths[1], 0, 1)
    row, column = "lane / 4", "lane % 4 * 2 + half"
    row, column = (column, row) if trans else (row, column)
    held = f"((u16 *)&OPERAND({first} + matrix))[half]"
    stored = f"rows[8 * matrix + {row}][{column}]"
    return f"""
        u16 *rows[LANES];
        for (int i = 0; i < 8 * {count}; i++)
            rows[i] = warp->shared(warp, OF_LANE({address}, i) + instruction->offset, 16);
        for (int matrix = 0; matrix < {count}; matrix++)
            EACH_LANE for (int half = 0; half < 2; half++)
                {f"{held} = {stored}" if op == "ld" else f"{stored} = {held}"};"""


@_rule(r"shfl\.sync\.(?P<mode>bfly|idx)\.b32", Kind.COLLECTIVE)
def _shuffle(widths, mode):
    """The fourth operand holds the last lane of a segment, and the bits that number segments."""
    source = "lane ^ given" if mode == "bfly" else "(lane & segment) | (given & ~segment)"
    return f"""
        u64 before[LANES];
        EACH_LANE before[lane] = OPERAND(1);
        EACH_LANE {{
            int given = OPERAND(2) & 31, segment = OPERAND(3) >> 8 & 31, source = {source};
            int last = (lane & segment) | (OPERAND(3) & 31 & ~segment);
            OPERAND(0) = before[source <= last ? source : lane];
        }}"""


@_rule(r"redux\.sync\.add\.s32", Kind.COLLECTIVE)
def _warp_sum(widths):
    return """
        u32 sums[LANES] = {0};
        EACH_LANE for (int other = 0; other < LANES; other++)
            if (OPERAND(2) >> other & 1) sums[lane] += OF_LANE(1, other);
        EACH_LANE OPERAND(0) = sums[lane];"""


@_rule(r"(?P<op>add|sub|mul(?=\.lo)|and|or|xor)(?:\.lo)?\.(?P<t>pred|[bsu](?:16|32|64))")
def _wrapping(widths, op, t):
    return _formula(f"(u64){{a}} {_SYMBOLS[op]} {{b}}", t)


@_rule(rf"(?P<op>mul|mad)\.(?P<part>lo|hi|wide)\.{_INTEGER}")
def _product(widths, op, part, t):
    product = f"({t[0]}128){_read(1, t)} * {_read(2, t)} >> {_bits(t) * (part == 'hi')}"
    result = f"{t[0]}{2 * _bits(t)}" if part == "wide" else t
    return _write(result, f"({product}) + {'OPERAND(3)' if op == 'mad' else 0}")


_ON_INTEGERS = {
    # A quotient by 0 is unspecified, and does not trap.
    "div": "{b} ? (s128){a} / {b} : -1",
    "rem": "{b} ? (s128){a} % {b} : -1",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "abs": "{a} < 0 ? -(u64){a} : {a}",
    "neg": "-(u64){a}",
    "not": "~{a}",
    "popc": "__builtin_popcountll({a})",
    "shl": "(u32)OPERAND(2) > 63 ? 0 : (u64){a} << (u32)OPERAND(2)",
    "shr": "(s128){a} >> ((u32)OPERAND(2) > 63 ? 64 : (u32)OPERAND(2))",
    "prmt": "permuted({a}, {b}, {c})",
    "shf.l.wrap": "((u64){b} << 32 | {a}) << ({c} & 31) >> 32",
    "shf.r.wrap": "((u64){b} << 32 | {a}) >> ({c} & 31)",
    "bfi": "{b} ^ (({b} ^ (u128){a} << (u8){c}) & (((u128)1 << (u8){d}) - 1) << (u8){c})",
}


@_rule(rf"(?P<op>{'|'.join(_ON_INTEGERS)})\.(?P<t>pred|[bsu](?:16|32|64))")
def _on_integers(widths, op, t):
    return _formula(_ON_INTEGERS[op], t)


@_rule(rf"bfe\.{_INTEGER}")
def _bit_field(widths, t):
    at_the_top = f"({t[0]}128)((u128)({{a}} >> (u8){{b}}) << (128 - (u8){{c}}))"
    return _formula(f"(u8){{c}} ? {at_the_top} >> (128 - (u8){{c}}) : 0", t)


# Without `.rn`, ptxas may fuse a product into a sum. bnorm's kernels forbid it to.
_ON_FLOATS = {
    **{op: f"{{a}} {_SYMBOLS[op]} {{b}}" for op in ("add", "sub", "mul")},
    **{f"{op}.rn": f"{{a}} {_SYMBOLS[op]} {{b}}" for op in ("add", "sub", "mul", "div")},
    **dict.fromkeys(["div.full", "div.approx"], "divide_roughly({a}, {b})"),
    **dict.fromkeys(["sqrt.rn", "sqrt.approx"], "sqrt{f}({a})"),
    **dict.fromkeys(["rcp.rn", "rcp.approx"], "1 / {a}"),
    **{op: f"f{op}{{f}}({{a}}, {{b}})" for op in ("min", "max")},
    **{
        f"{op}.NaN": f"isunordered({{a}}, {{b}}) ? NAN : f{op}{{f}}({{a}}, {{b}})"
        for op in ("min", "max")
    },
    "rsqrt.approx": "1 / sqrt{f}({a})",
    "ex2.approx": "exp2f({a})",
    "lg2.approx": "log2f({a})",
    "fma.rn": "fma{f}({a}, {b}, {c})",
    "abs": "fabs{f}({a})",
    "neg": "-{a}",
    "copysign": "copysign{f}({b}, {a})",
}


@_rule(r"(?P<op>rcp\.approx|rsqrt\.approx)\.ftz\.f64")
def _float64_seed(widths, op):
    seed = _ON_FLOATS[op].replace("{a}", "upper_half({a})")
    return _formula(f"upper_half({seed})", "f64", ftz=True)


@_rule(rf"(?P<op>{'|'.join(_ON_FLOATS)}){_FLUSH}\.{_FLOAT}")
def _on_floats(widths, op, ftz, t):
    return _formula(_ON_FLOATS[op], t, ftz)


@_rule(r"(?P<op>(?:add|sub|mul|fma)\.rn)\.f32x2")
def _on_pairs(widths, op):
    def half(shift):
        sources = {name: f"from_f32(OPERAND({i}) >> {shift})" for i, name in enumerate("abc", 1)}
        return f"to_f32({_ON_FLOATS[op].format(**sources, f='f')}) << {shift}"

    return f"OPERAND(0) = {half(0)} | {half(32)};"


@_rule(r"(?P<op>(?:add|sub|fma)\.rn)\.f32\.(?P<t>f16|bf16)")
def _mixed_precision(widths, op, t):
    """Only the last source is float32."""
    types = [t] * (len(widths) - 2) + ["f32"]
    sources = {"abc"[i]: _read(i + 1, each) for i, each in enumerate(types)}
    return _write("f32", _ON_FLOATS[op].format(**sources, f="f"))


@_rule(rf"fma\.r(?P<toward>m|p){_FLUSH}\.f32")
def _directed_fma(widths, toward, ftz):
    return _formula(f"fma_toward({{a}}, {{b}}, {{c}}, {1 if toward == 'p' else -1})", "f32", ftz)


@_rule(rf"setp\.(?:(?P<op>eq|ne|lt|le|gt|ge)(?P<or_nan>u)?|(?P<test>nan|num)){_FLUSH}\.{_ANY}")
def _compare(widths, op, or_nan, test, ftz, t):
    if len(widths) != 3:
        raise UnknownInstruction("the executor's setp takes two sources")
    a, b = _read(1, t, ftz), _read(2, t, ftz)
    unordered = f"isunordered({a}, {b})" if _is_float(t) else "0"
    ordered = f"{a} {_SYMBOLS[op]} {b}" if op else int(test == "num")
    return _write("pred", f"{unordered} ? {int(bool(or_nan or test == 'nan'))} : {ordered}")


@_rule(r"cvt\.rn\.(?P<t>f16|bf16)x2\.f32")
def _pack(widths, t):
    return f"OPERAND(0) = to_{t}({_read(1, 'f32')}) << 16 | to_{t}({_read(2, 'f32')});"


@_rule(
    rf"cvt(?:\.rn|\.r(?P<whole>[nzmp])i)?{_FLUSH}(?P<sat>\.sat(?=\.f32))?\.(?P<to>[a-z]+\d+)\.{_ANY}"
)
def _convert(widths, whole, ftz, sat, to, t):
    value = _read(1, t, ftz and t == "f32")
    if whole:
        value = f"{ {'n': 'rint', 'z': 'trunc', 'm': 'floor', 'p': 'ceil'}[whole] }({value})"
    if sat:
        value = f"fmin(fmax({value}, 0), 1)"
    if _is_float(t) and not _is_float(to):
        low = -(2 ** (_bits(to) - 1)) * (to[0] == "s")
        clamped = f"fminl(fmaxl({value}, {low}.0L), {low + 2 ** _bits(to) - 1}.0L)"
        value = f"isnan({value}) ? 0 : {clamped}"
    return _write(to, value, ftz and to == "f32")


def translate(opcode, widths):
    """The kind of an instruction, and the C source of its function `run` if it needs one."""
    for pattern, kind, write in _RULES:
        if match := pattern.fullmatch(opcode):
            if (body := write(widths, **match.groupdict())) is None:
                return kind, None
            body = f"EACH_LANE {{ {body} }}" if kind == Kind.PLAIN else body
            head = "void run(Warp *warp, const Instruction *instruction, u32 lanes)"
            return kind, f'#include "machine.h"\n{head} {{\n{body}\n}}\n'
    raise UnknownInstruction(f"the executor does not know the instruction {opcode}")
