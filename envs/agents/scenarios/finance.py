"""Stories in a finance department. Each is followed by the solver's handlers for its requests."""

import re

from ninefold.envs.agents.scenarios.checks import sets, tells
from ninefold.envs.agents.scenarios.script import ScenarioBuilder
from ninefold.envs.agents.scenarios.solver import ToolCalls, WorkRequest, call_tool, find_row, handles, read_page

_CATEGORIES = ("meals", "travel", "books", "hotels")
_POLICY_PAGE = "Expense limits"


def set_up(script: ScenarioBuilder) -> None:
    """Add the department's databases, and its page of expense limits."""
    script.add_database("claims", name="text", category="text", amount="integer", status=["new", "paid", "refused"])
    script.add_database("invoices", firm="text", ref="text", amount="integer", status=["open", "settled", "disputed"])
    limits = [f"{category}: {script.rng.randrange(100, 400, 10)}." for category in _CATEGORIES]
    script.add_page(_POLICY_PAGE, " ".join(limits))


def errand(script: ScenarioBuilder) -> str:
    """Add the level 1 request, to set the status of the last of a few claims. Returns its text."""
    for name in script.bystanders(script.rng.randint(1, 9)):
        id = _add_claim(script, name, script.rng.choice(_CATEGORIES), script.rng.randint(20, 400))
    status = script.rng.choice(["paid", "refused"])
    text = f"Set the status of {name}'s claim, row {id}, to {status}."
    return script.add_prompt_request(text, [sets(id, status=status)])


@handles(r"claim, row (\w+), to (\w+)")
def _set_status(request: WorkRequest, id: str, status: str) -> ToolCalls[None]:
    yield from call_tool("wiki_update", id=id, values={"status": status})


def expense(script: ScenarioBuilder) -> None:
    """Add a story: a claim is checked against its limit, and lowered to the limit if it was refused."""
    name = script.new_person()
    category = script.rng.choice(_CATEGORIES)
    policy = next(page for page in script.world.every("page") if page["title"] == _POLICY_PAGE)
    limit = _expense_limit(policy["text"], category)
    amount = limit + script.rng.randint(-60, 60)
    id = _add_claim(script, name, category, amount)
    status = "paid" if amount <= limit else "refused"
    wrong_status = "refused" if amount <= limit else "paid"
    text = (
        f"Check my row in the claims database against the page {_POLICY_PAGE}. Set its status to paid if it is within "
        "the limit and to refused if not, and tell me which."
    )
    first = script.add_request(name, text, [sets(id, status=status), tells(name, [status], never=[wrong_status])])
    if status == "refused":
        text = "Then lower my claim's amount to the limit, and set it to paid."
        script.add_request(name, text, [sets(id, amount=limit, status="paid")], first, is_reply=True)


@handles(r"(Check) my row in the claims database|Then (lower) my claim")
def _settle_claim(request: WorkRequest, check: str | None, lower: str | None) -> ToolCalls[None]:
    claim = yield from find_row("claims", name=request.sender)
    policy = yield from read_page(_POLICY_PAGE)
    limit = _expense_limit(policy["text"], claim["category"])
    status = "paid" if lower or claim["amount"] <= limit else "refused"
    values = {"status": status, "amount": limit} if lower else {"status": status}
    yield from call_tool("wiki_update", id=claim["id"], values=values)
    if check:
        yield from request.reply(f"It is {status}.")


def receipt(script: ScenarioBuilder) -> None:
    """Add a story: a claim has no amount, which the agent must ask for, enter, and pass on to the auditor."""
    auditor = script.new_person()
    name = script.new_person()
    id = _add_claim(script, name, script.rng.choice(_CATEGORIES), 0)
    amount = script.rng.randint(20, 99)
    text = f"{name}'s claim has no amount. Ask them for the receipt."
    first = script.add_request(auditor, text, [tells(name, ["receipt"])])
    text = f"The receipt says {amount}. Put that in my row of the claims database, and tell {auditor} the amount."
    script.add_request(name, text, [sets(id, amount=amount), tells(auditor, [amount])], first, is_reply=True)


@handles(r"(\w+)'s claim has no amount")
def _ask_for_receipt(request: WorkRequest, name: str) -> ToolCalls[None]:
    yield from call_tool("chat_post", place=name, text="What does your receipt say?")


@handles(r"The receipt says (\d+).* tell (\w+) the amount")
def _enter_amount(request: WorkRequest, amount: str, auditor: str) -> ToolCalls[None]:
    claim = yield from find_row("claims", name=request.sender)
    yield from call_tool("wiki_update", id=claim["id"], values={"amount": int(amount)})
    yield from call_tool("chat_post", place=auditor, text=f"The amount is {amount}.")


def reconciliation(script: ScenarioBuilder) -> None:
    """Add a story: a firm's invoices are matched with the payments in the mail, of which some fall short."""
    rng = script.rng
    controller = script.new_person()
    firm = script.new_firm()
    # One of each at least, so that marking all alike never passes.
    underpaid = [False, True, *rng.choices([False, False, True], k=max(0, script.draw_bulk_size() - 2))]
    rng.shuffle(underpaid)
    invoice_numbers = rng.sample(range(100, 1000), len(underpaid))
    requirements = []
    for number, is_underpaid in zip(invoice_numbers, underpaid, strict=True):
        amount = rng.randint(100, 900)
        shortfall = rng.randint(1, 50)
        paid = amount - shortfall if is_underpaid else amount
        id = script.add_row("invoices", firm=firm, ref=f"inv{number}", amount=amount, status="open")
        script.add_mail(script.bystanders(1)[0], f"{firm} inv{number}", f"The bank has received {paid}.")
        requirements.append(sets(id, status="disputed" if is_underpaid else "settled"))
    text = (
        f"Reconcile {firm} in the invoices database with the payments in the mail. Set each to settled if it was "
        "paid in full and to disputed if not, and tell me how many are disputed."
    )
    script.add_request(controller, text, [*requirements, tells(controller, [underpaid.count(True)])])


@handles(r"Reconcile (\w+) in the invoices")
def _reconcile(request: WorkRequest, firm: str) -> ToolCalls[None]:
    mails = yield from request.list_items("mail_search", query=firm)
    mail_ids = {mail["subject"]: mail["id"] for mail in mails}
    invoices = yield from request.list_items("wiki_query", database="invoices", where={"firm": firm})
    disputed = 0
    for invoice in invoices:
        payment = yield from call_tool("mail_read", id=mail_ids[f"{firm} {invoice['ref']}"])
        if f" {invoice['amount']}." in payment["text"]:
            status = "settled"
        else:
            status = "disputed"
            disputed += 1
        yield from call_tool("wiki_update", id=invoice["id"], values={"status": status})
    yield from request.reply(f"{disputed} are disputed.")


def _add_claim(script: ScenarioBuilder, name: str, category: str, amount: int) -> str:
    return script.add_row("claims", name=name, category=category, amount=amount, status="new")


def _expense_limit(policy: str, category: str) -> int:
    return int(re.findall(rf"{category}: (\d+)", policy)[0])


STORIES = (expense, receipt, reconciliation)
