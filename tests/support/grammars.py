"""Schemas and regular expressions that are hard on a grammar compiler."""

# llguidance writes out all the text that a grammar dictates, which here is terabytes: at once, or after a first choice.
SLOW_TO_COMPILE = {"type": "array", "items": {"const": "x" * 20_000}, "minItems": 10**9}
LATE_STALL = SLOW_TO_COMPILE | {"prefixItems": [{"type": "boolean"}]}

COUNTS = (0, 1, 2, 3, 7, 64, 1000, 65_536, 2**31 - 1, 2**53 - 1, 10**30)
ATOMS = ("a", "b", ".", r"\w", r"\d", r"\p{L}", "[ab]", "[^a]", "é", "(?i:k)", "", "/", "\\\\", '"')


def chain(length, link=lambda ref: ref, last=None):
    """Definitions that each refer to the next."""
    definitions = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): last or {"type": "null"}}}


def random_regex(chance, depth=4):
    if not depth or chance.random() < 0.15:
        return chance.choice(ATOMS)
    first, second = random_regex(chance, depth - 1), random_regex(chance, depth - 1)
    low, high = sorted(chance.choices(COUNTS[:9], k=2))
    repeats = (f"({first}){{{high}}}", f"({first}){{{low},{high}}}", f"({first})*")
    return chance.choice((first + second, first + second, f"({first}|{second})", *repeats))


def random_schema(chance):
    """Its definitions may refer to each other in cycles, or in a long chain."""

    def part(depth):
        low, high = sorted(chance.choices(COUNTS, k=2))
        leaves = (
            lambda: {"$ref": f"#/$defs/{chance.randrange(3)}"},
            lambda: {"type": "string", "pattern": f"^{random_regex(chance, 3)}$"},
            lambda: {"type": "string", "minLength": low, "maxLength": high},
            lambda: {"type": chance.choice(("integer", "number")), "minimum": low, "maximum": high},
            lambda: {"type": "number", "multipleOf": chance.choice((*COUNTS, 0.001, 1e-300))},
            lambda: {"enum": [None, low, "a"]},
        )
        branches = (
            lambda: {chance.choice(("allOf", "anyOf", "oneOf")): [part(depth - 1) for _ in range(3)]},
            lambda: {"type": "array", "items": part(depth - 1), "minItems": low, "maxItems": high},
            lambda: {"type": "object", "properties": {"a": part(depth - 1), "b": part(depth - 1)}, "required": ["a"]},
            lambda: {"type": "object", "patternProperties": {random_regex(chance, 2): part(depth - 1)}},
        )
        return chance.choice(leaves + branches * 2 if depth else leaves)()

    links = (
        lambda ref: {chance.choice(("allOf", "anyOf", "oneOf")): [ref, ref | {"minItems": 1}]},
        lambda ref: {"type": "array", "prefixItems": [ref, ref], "minItems": 2, "maxItems": 2},
        lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]},
    )
    if chance.random() < 0.2:
        return chain(chance.choice((3, 30, 1200)), chance.choice(links), part(1))
    return part(2) | {"$defs": {str(number): part(2) for number in range(3)}}
