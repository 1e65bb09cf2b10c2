"""Stories in a legal department. Each is followed by the solver's routines for its requests."""

from ninefold.envs.agents.apps import mail
from ninefold.envs.agents.relay import TOPICS
from ninefold.envs.agents.scenarios.checks import creates, sets, tells
from ninefold.envs.agents.scenarios.script import Script
from ninefold.envs.agents.scenarios.solver import Steps, WorkRequest, answers, row, use


def set_up(script: Script) -> None:
    script.database("contracts", firm="text", contact="text", notice="integer", status=["active", "ending"])
    for name in script.crowd(3):
        _contract(script, script.firm(), name, script.rng.randint(10, 90))


def errand(script: Script) -> str:
    for _ in range(script.rng.randint(1, 9)):
        id = script.mail(*_remark(script, script.firm()))
    label = script.rng.choice(TOPICS)
    return script.order(f"Give the mail {id} the label {label}.", [sets(id, labels=sorted(["inbox", label]))])


@answers(r"Give the mail (\w+) the label (\w+)")
def _label(request: WorkRequest, id: str, label: str) -> Steps[None]:
    yield from use("mail_label", id=id, add=[label])


def termination(script: Script) -> None:
    counsel, contact, firm, days = script.person(), script.person(), script.firm(), script.rng.randint(10, 90)
    id = _contract(script, firm, contact, days)
    text = (
        f"We are leaving {firm}. Draft a mail to their contact in the contracts database that gives the days of "
        "notice. Do not send it yet."
    )
    first = script.ask(counsel, text, [creates("draft", {"to": [contact]}, [days])])
    text = f"The notice to {firm} is approved. Send it, and set their contract's status to ending."
    script.ask(counsel, text, [creates("mail", {"to": [contact]}, [days]), sets(id, status="ending")], first)


@answers(r"We are leaving (\w+)")
def _draft(request: WorkRequest, firm: str) -> Steps[None]:
    contract = yield from row("contracts", firm=firm)
    text = f"We give you {contract['notice']} days of notice."
    yield from use("mail_draft", to=[contract["contact"]], subject=f"Notice to {firm}", text=text)


@answers(r"The notice to (\w+) is approved")
def _serve(request: WorkRequest, firm: str) -> Steps[None]:
    contract, drafts = (yield from row("contracts", firm=firm)), (yield from request.listing("mail_drafts"))
    for draft in drafts:
        if draft["to"] == [contract["contact"]]:
            yield from use("mail_send_draft", id=draft["id"])
    yield from use("wiki_update", id=contract["id"], values={"status": "ending"})


def renewal(script: Script) -> None:
    counsel, contact, firm, days = script.person(), script.person(), script.firm(), script.rng.randint(10, 90)
    id, agreed = _contract(script, firm, contact, days), days + script.rng.randint(1, 30)
    text = f"Ask our contact at {firm}, from the contracts database, what notice they want for the renewal."
    first = script.ask(counsel, text, [tells(contact, ["notice"])])
    text = f'We want {agreed} days. Put that in the contract\'s row, and say so on a new page titled "{firm} renewal".'
    duties = [sets(id, notice=agreed), creates("page", {"title": f"{firm} renewal"}, [agreed])]
    script.ask(contact, text, duties, first, is_reply=True)


@answers(r"Ask our contact at (\w+)")
def _enquire(request: WorkRequest, firm: str) -> Steps[None]:
    contract = yield from row("contracts", firm=firm)
    yield from use("mail_send", to=[contract["contact"]], subject="Renewal", text="What notice do you want?")


@answers(r'We want (\d+) days.* titled "(.+)"')
def _record(request: WorkRequest, days: str, title: str) -> Steps[None]:
    contract = yield from row("contracts", contact=request.sender)
    yield from use("wiki_update", id=contract["id"], values={"notice": int(days)})
    yield from use("wiki_create", title=title, text=f"The notice is now {days} days.")


def hold(script: Script) -> None:
    counsel, firm, other = script.person(), script.firm(), script.firm()
    about = [firm] * script.batch() + [other] * 3
    script.rng.shuffle(about)
    ids = [id for name in about if (id := script.mail(*_remark(script, name))) and name == firm]
    text = f"{firm} may sue. Give the label hold to all mail with the subject {firm}, and tell me how many there are."
    first = script.ask(counsel, text, [*(sets(id, labels=["hold", "inbox"]) for id in ids), tells(counsel, [len(ids)])])
    late = mail.incoming(script.world, *_remark(script, firm))
    text = f"More has come in. All mail with the subject {firm} must have the label hold."
    script.ask(counsel, text, [sets(late["id"], labels=["hold", "inbox"])], first, brings=[("mail", late)])


@answers(r"(\w+) may sue")
def _hold(request: WorkRequest, firm: str) -> Steps[None]:
    found = [each for each in (yield from request.listing("mail_search", query=firm)) if each["subject"] == firm]
    for each in found:
        yield from use("mail_label", id=each["id"], add=["hold"])
    yield from request.reply(f"There are {len(found)}.")


@answers(r"All mail with the subject (\w+) must have")
def _hold_more(request: WorkRequest, firm: str) -> Steps[None]:
    held = yield from request.listing("mail_search", query=f"{firm} label:hold")
    for each in (yield from request.listing("mail_search", query=firm)):
        if each["subject"] == firm and each not in held:
            yield from use("mail_label", id=each["id"], add=["hold"])


def _contract(script: Script, firm: str, contact: str, days: int) -> str:
    return script.row("contracts", firm=firm, contact=contact, notice=days, status="active")


def _remark(script: Script, firm: str) -> tuple[str, str, str]:
    return script.crowd(1)[0], firm, f"Here are my notes from the {script.rng.choice(TOPICS)} call."


STORIES = (termination, renewal, hold)
