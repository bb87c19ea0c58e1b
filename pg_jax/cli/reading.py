"""From what is typed on a command line to estimators, environments, settings and grids."""

import itertools
import re
import sys
import types
from pathlib import Path
from typing import Any

import pg_jax as pg
from pg_jax._util import checks
from pg_jax._util.checks import InputError
from pg_jax.cli.errors import USER_FILES

_MOST_SEEDS = 10_000_000
_MODULES: dict[tuple[Path, bytes], types.ModuleType] = {}


def from_file(text: str) -> Any:
    """What `file.py:name` names; any other text as it is."""
    match = re.fullmatch(r"(.+\.py)(?::+(\w*))?", text.strip(), re.IGNORECASE)
    if match is None:
        return text
    path, name = Path(match[1]).expanduser(), match[2]
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    defined = vars(_module(path.resolve()))
    if name in defined:
        return defined[name]
    own = [key for key, x in defined.items() if key[0] != "_" and not isinstance(x, types.ModuleType)]
    if not name:
        raise InputError(f"Say which of the names in {path} is meant, as in {path}:{(own or ['name'])[-1]}.")
    return defined[checks.choice(f"name in {path}", name, own)]


def estimator(text: str) -> Any:
    """From `gae`, `file.py:function`, `gae(lam=0.5)`, or a wrapper.

    Those are written `normalized(gae)`, `per_group(gae)` and `with_kl(gae, k3_in_loss, beta=0.1)`.
    """
    if match := re.fullmatch(r"normalized\((.+)\)", text.strip(), re.IGNORECASE):
        return pg.normalized(estimator(match[1]))
    if match := re.fullmatch(r"per_group\((.+)\)", text.strip(), re.IGNORECASE):
        return pg.per_group(estimator(match[1]))
    if match := re.fullmatch(r"with_kl\((.+)\)", text.strip(), re.IGNORECASE):
        inner, *rest = _split(match[1]) or [""]
        settings = pairs([[word if "=" in word else f"form={word}" for word in rest]])
        return pg.configure(pg.with_kl(estimator(inner), settings.pop("form", "k1_in_reward")), **settings)
    match = re.fullmatch(r"(.+?)\(([^()]*)\)", text.strip())
    function = pg.estimators.as_estimator(from_file(match[1] if match else text))
    return pg.configure(function, **pairs([_split(match[2])])) if match else function


def environment(text: str) -> Any:
    """A name, or from a file an environment or something that makes one."""
    env = pg.TokenTask if checks.plain(text) == "tokentask" else from_file(text)
    return env() if isinstance(env, type | types.FunctionType) else env


def pairs(groups: list[list[str]]) -> dict[str, str]:
    """{name: value} from words such as gamma=0.9."""
    found: dict[str, str] = {}
    for word in (word for group in groups for word in group):
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (name and equals and value):
            raise InputError(f"A setting is written name=value, as in gamma=0.9, but this is {word!r}.")
        if name in found:
            raise InputError(f"{name} is given twice.")
        found[name] = value
    return found


def value(name: str, text: str, env: Any = None) -> Any:
    """A setting's value. Numbers and names stay text, which the setting itself reads.

    A reference may be a saved policy, which acts in `env`.
    """
    if name.lower() == "reference" and not checks.is_none(text) and from_file(text) is text:
        return pg.load_policy(text, env=env)
    return estimator(text) if name.lower() == "estimator" else from_file(text)


def grid(groups: list[list[str]], env: Any = None) -> dict[str, list[Any]]:
    """{name: values} from words such as gamma=0.9,0.99."""
    return {name: [value(name, each, env) for each in _split(text)] for name, text in pairs(groups).items()}


def seeds(text: str) -> Any:
    """A count from "64", or seed numbers from "0-9", "3,5,8" or "7,"."""
    if not re.search(r",|\d-\d", text):
        return checks.count("seeds", text)
    if re.search(r",0\d", text) or re.fullmatch(r"[1-9],\d{3}", text.strip()):
        raise InputError(
            f"--seeds {text} could be a count or seed numbers. Write a count with no commas, as in 1000, or "
            "seed numbers with no leading zeros and a comma at the end, as in '1,100,'."
        )
    numbers: list[int] = []
    for part in _split(text):
        first, dash, last = part.partition("-")
        low = checks.count("A seed", first, 0)
        high = checks.count(f"The end of {part}", last, low) if dash else low
        if len(numbers) + high - low >= _MOST_SEEDS:
            raise InputError(f"A sweep holds at most {_MOST_SEEDS:,} runs.")
        numbers += range(low, high + 1)
    return numbers


def _split(text: str) -> list[str]:
    """At the commas that are not in brackets."""
    depths = itertools.accumulate((letter in "([") - (letter in ")]") for letter in text)
    marked = "".join("\0" if letter == "," and not depth else letter for letter, depth in zip(text, depths))
    return [part.strip() for part in marked.split("\0") if part.strip()]


def _module(path: Path) -> types.ModuleType:
    """Runs a file once, with its neighbours importable. No bytecode is left behind."""
    source = path.read_bytes()
    if (path, source) not in _MODULES:
        USER_FILES.add(path)
        sys.path.append(str(path.parent))
        module = types.ModuleType(f"pg_jax_file_{len(_MODULES)}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        _MODULES[path, source] = module
    return _MODULES[path, source]
