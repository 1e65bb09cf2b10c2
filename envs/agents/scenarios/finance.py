"""Stories in a finance department. Each is followed by the solver's routines for its requests."""

import re

from ninefold.envs.agents.scenarios.checks import sets, tells
from ninefold.envs.agents.scenarios.script import Script
from ninefold.envs.agents.scenarios.solver import Steps, WorkRequest, answers, page, row, use

_CATEGORIES = ("meals", "travel", "books", "hotels")
_POLICY = "Expense limits"


def set_up(script: Script) -> None:
    script.database("claims", name="text", category="text", amount="integer", status=["new", "paid", "refused"])
    script.database("invoices", firm="text", ref="text", amount="integer", status=["open", "settled", "disputed"])
    script.page(_POLICY, " ".join(f"{name}: {script.rng.randrange(100, 400, 10)}." for name in _CATEGORIES))


def errand(script: Script) -> str:
    for name in script.crowd(script.rng.randint(1, 9)):
        id = _claim(script, name, script.rng.choice(_CATEGORIES), script.rng.randint(20, 400))
    status = script.rng.choice(["paid", "refused"])
    return script.order(f"Set the status of {name}'s claim, row {id}, to {status}.", [sets(id, status=status)])


@answers(r"claim, row (\w+), to (\w+)")
def _mark(request: WorkRequest, id: str, status: str) -> Steps[None]:
    yield from use("wiki_update", id=id, values={"status": status})


def expense(script: Script) -> None:
    name, category = script.person(), script.rng.choice(_CATEGORIES)
    limit = _limit(next(p["text"] for p in script.world.every("page") if p["title"] == _POLICY), category)
    id = _claim(script, name, category, amount := limit + script.rng.randint(-60, 60))
    status, other = ("paid", "refused") if amount <= limit else ("refused", "paid")
    text = (
        f"Check my row in the claims database against the page {_POLICY}. Set its status to paid if it is within "
        "the limit and to refused if not, and tell me which."
    )
    first = script.ask(name, text, [sets(id, status=status), tells(name, [status], [other])])
    if status == "refused":
        text = "Then lower my claim's amount to the limit, and set it to paid."
        script.ask(name, text, [sets(id, amount=limit, status="paid")], first, is_reply=True)


@answers(r"(Check) my row in the claims database|Then (lower) my claim")
def _settle(request: WorkRequest, check: str | None, lower: str | None) -> Steps[None]:
    claim = yield from row("claims", name=request.sender)
    limit = _limit((yield from page(_POLICY))["text"], claim["category"])
    status = "paid" if lower or claim["amount"] <= limit else "refused"
    yield from use("wiki_update", id=claim["id"], values={"status": status} | ({"amount": limit} if lower else {}))
    if check:
        yield from request.reply(f"It is {status}.")


def receipt(script: Script) -> None:
    auditor, name = script.person(), script.person()
    id, amount = _claim(script, name, script.rng.choice(_CATEGORIES), 0), script.rng.randint(20, 99)
    first = script.ask(auditor, f"{name}'s claim has no amount. Ask them for the receipt.", [tells(name, ["receipt"])])
    text = f"The receipt says {amount}. Put that in my row of the claims database, and tell {auditor} the amount."
    script.ask(name, text, [sets(id, amount=amount), tells(auditor, [amount])], first, is_reply=True)


@answers(r"(\w+)'s claim has no amount")
def _chase(request: WorkRequest, name: str) -> Steps[None]:
    yield from use("chat_post", place=name, text="What does your receipt say?")


@answers(r"The receipt says (\d+).* tell (\w+) the amount")
def _enter(request: WorkRequest, amount: str, auditor: str) -> Steps[None]:
    claim = yield from row("claims", name=request.sender)
    yield from use("wiki_update", id=claim["id"], values={"amount": int(amount)})
    yield from use("chat_post", place=auditor, text=f"The amount is {amount}.")


def reconciliation(script: Script) -> None:
    controller, firm, duties, disputed = script.person(), script.firm(), [], 0
    # One of each at least, so that marking all alike never passes.
    faults = [False, True, *script.rng.choices([False, False, True], k=max(0, script.batch() - 2))]
    script.rng.shuffle(faults)
    for number, fault in zip(script.rng.sample(range(100, 1000), len(faults)), faults, strict=True):
        amount, short = script.rng.randint(100, 900), fault * script.rng.randint(1, 50)
        id = script.row("invoices", firm=firm, ref=f"inv{number}", amount=amount, status="open")
        script.mail(script.crowd(1)[0], f"{firm} inv{number}", f"The bank has received {amount - short}.")
        duties.append(sets(id, status="disputed" if short else "settled"))
        disputed += bool(short)
    text = (
        f"Reconcile {firm} in the invoices database with the payments in the mail. Set each to settled if it was "
        "paid in full and to disputed if not, and tell me how many are disputed."
    )
    script.ask(controller, text, [*duties, tells(controller, [disputed])])


@answers(r"Reconcile (\w+) in the invoices")
def _reconcile(request: WorkRequest, firm: str) -> Steps[None]:
    payments = {each["subject"]: each["id"] for each in (yield from request.listing("mail_search", query=firm))}
    disputed = 0
    for invoice in (yield from request.listing("wiki_query", database="invoices", where={"firm": firm})):
        payment = yield from use("mail_read", id=payments[f"{firm} {invoice['ref']}"])
        disputed += (short := f" {invoice['amount']}." not in payment["text"])
        yield from use("wiki_update", id=invoice["id"], values={"status": "disputed" if short else "settled"})
    yield from request.reply(f"{disputed} are disputed.")


def _claim(script: Script, name: str, category: str, amount: int) -> str:
    return script.row("claims", name=name, category=category, amount=amount, status="new")


def _limit(policy: str, category: str) -> int:
    return int(re.findall(rf"{category}: (\d+)", policy)[0])


STORIES = (expense, receipt, reconciliation)
