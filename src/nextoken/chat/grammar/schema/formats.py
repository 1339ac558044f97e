"""String formats as patterns. Each allows the common spellings, which pydantic and zod accept too."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8]))"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_N = r"\d{1,6}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9]{1,30}(-[a-zA-Z0-9]{1,15}){0,2}"
_DOMAIN = rf"({_LABEL}\.){{1,3}}[a-zA-Z]{{2,24}}"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"(?=[^@]{{1,64}}@){_ATOM}(\.{_ATOM})*@{_DOMAIN}"
_PLAIN = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_PORT = r"(:([1-5]?\d{1,4}|6[0-4]\d{3}))?"
_PLACE = rf"({_DOMAIN}|[a-zA-Z][a-zA-Z0-9]{{0,30}}|{_IPV4}){_PORT}([/?]{_PLAIN}*)?(#{_PLAIN}*)?"
_SCHEME = "[a-z][a-z0-9+.-]{0,23}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV6 = "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))])
_IPV4_INTERFACE, _IPV6_INTERFACE = rf"{_IPV4}(/(3[0-2]|[12]?\d))?", rf"({_IPV6})(/(12[0-8]|1[01]\d|[1-9]?\d))?"
# A network's host bits are zero. These are the prefixes that end with a byte, or for IPv6 with a group.
_IPV4_NETWORK = "|".join(r"\.".join([_BYTE] * n + ["0"] * (4 - n)) + f"/{8 * n}" for n in range(5))
_IPV6_NETWORK = "|".join(f"{_groups(n)}::/{16 * n}" for n in range(8))

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)",
    "email": _EMAIL,
    "name-email": rf"\w+( \w+)* <{_EMAIL}>|{_EMAIL}",
    "hostname": rf"({_LABEL}\.){{0,3}}{_LABEL}",
    "uri": rf"(?!file:){_SCHEME}://([\w.~-]+(:[\w.~-]+)?@)?{_PLACE}|file:///{_PLAIN}*|(mailto|urn|tel|data):\w{_PLAIN}*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}
_HTTP_URL_LENGTH = 2083  # all that tells pydantic's HttpUrl from any other URL


def format_pattern(name: str, max_length: int | None) -> str | None:
    """None for a format that allows any text, such as `path` or `binary`, or that is unknown."""
    pattern = f"https?://{_PLACE}" if (name, max_length) == ("uri", _HTTP_URL_LENGTH) else _FORMATS.get(name)
    return pattern and f"^({pattern})$"
