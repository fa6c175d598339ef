"""The cost of explanations and of item filters, relative to plain lists.

python benchmarks/rules.py MODEL
"""

import sys

from timing import time_call

import driprec

N_USERS, ROUNDS = 10_000, 3


def main(path: str) -> None:
    model = driprec.load(path)
    users = model.state.users.sample(min(N_USERS, model.info.users), seed=0).to_list()
    items = model.state.catalog.to_frame()
    variants = {
        "plain": {},
        "half the catalogue denied": {"deny": items.sample(fraction=0.5, seed=0)},
        "1% of the catalogue allowed": {"allow": items.sample(fraction=0.01, seed=0)},
        "explained": {"explain": True},
    }
    rounds = [
        {name: time_call(model.recommend, users, **keywords)[1] for name, keywords in variants.items()}
        for _ in range(ROUNDS)
    ]
    fastest = {name: min(times[name] for times in rounds) for name in variants}
    for name, seconds in fastest.items():
        print(f"{name}: {seconds:.2f} s, {seconds / fastest['plain']:.2f} times plain")


if __name__ == "__main__":
    main(*sys.argv[1:])
