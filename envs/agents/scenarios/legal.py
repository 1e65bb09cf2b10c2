"""Stories in a legal department. Each is followed by the solver's handlers for its requests."""

from ninefold.envs.agents.apps import mail
from ninefold.envs.agents.relay import TOPICS
from ninefold.envs.agents.scenarios.checks import creates, sets, tells
from ninefold.envs.agents.scenarios.script import ScenarioBuilder
from ninefold.envs.agents.scenarios.solver import ToolCalls, WorkRequest, call_tool, find_row, handles


def set_up(script: ScenarioBuilder) -> None:
    """Add the contracts database, with a few contracts in it."""
    script.add_database("contracts", firm="text", contact="text", notice="integer", status=["active", "ending"])
    for name in script.bystanders(3):
        _add_contract(script, script.new_firm(), name, script.rng.randint(10, 90))


def errand(script: ScenarioBuilder) -> str:
    """Add the level 1 request, to label the last of a few mails. Returns its text."""
    for _ in range(script.rng.randint(1, 9)):
        id = script.add_mail(*_mail_about(script, script.new_firm()))
    label = script.rng.choice(TOPICS)
    text = f"Give the mail {id} the label {label}."
    return script.add_prompt_request(text, [sets(id, labels=sorted(["inbox", label]))])


@handles(r"Give the mail (\w+) the label (\w+)")
def _label_mail(request: WorkRequest, id: str, label: str) -> ToolCalls[None]:
    yield from call_tool("mail_label", id=id, add=[label])


def termination(script: ScenarioBuilder) -> None:
    """Add a story: a notice to end a contract is drafted, and sent only when it has been approved."""
    counsel = script.new_person()
    contact = script.new_person()
    firm = script.new_firm()
    days = script.rng.randint(10, 90)
    id = _add_contract(script, firm, contact, days)
    text = (
        f"We are leaving {firm}. Draft a mail to their contact in the contracts database that gives the days of "
        "notice. Do not send it yet."
    )
    first = script.add_request(counsel, text, [creates("draft", {"to": [contact]}, [days])])
    text = f"The notice to {firm} is approved. Send it, and set their contract's status to ending."
    script.add_request(counsel, text, [creates("mail", {"to": [contact]}, [days]), sets(id, status="ending")], first)


@handles(r"We are leaving (\w+)")
def _draft_notice(request: WorkRequest, firm: str) -> ToolCalls[None]:
    contract = yield from find_row("contracts", firm=firm)
    text = f"We give you {contract['notice']} days of notice."
    yield from call_tool("mail_draft", to=[contract["contact"]], subject=f"Notice to {firm}", text=text)


@handles(r"The notice to (\w+) is approved")
def _send_notice(request: WorkRequest, firm: str) -> ToolCalls[None]:
    contract = yield from find_row("contracts", firm=firm)
    drafts = yield from request.list_items("mail_drafts")
    for draft in drafts:
        if draft["to"] == [contract["contact"]]:
            yield from call_tool("mail_send_draft", id=draft["id"])
    yield from call_tool("wiki_update", id=contract["id"], values={"status": "ending"})


def renewal(script: ScenarioBuilder) -> None:
    """Add a story: a firm's contact is asked for a new notice period, which then goes in a row and on a page."""
    counsel = script.new_person()
    contact = script.new_person()
    firm = script.new_firm()
    days = script.rng.randint(10, 90)
    id = _add_contract(script, firm, contact, days)
    agreed = days + script.rng.randint(1, 30)
    text = f"Ask our contact at {firm}, from the contracts database, what notice they want for the renewal."
    first = script.add_request(counsel, text, [tells(contact, ["notice"])])
    text = f'We want {agreed} days. Put that in the contract\'s row, and say so on a new page titled "{firm} renewal".'
    requirements = [sets(id, notice=agreed), creates("page", {"title": f"{firm} renewal"}, [agreed])]
    script.add_request(contact, text, requirements, first, is_reply=True)


@handles(r"Ask our contact at (\w+)")
def _ask_for_notice(request: WorkRequest, firm: str) -> ToolCalls[None]:
    contract = yield from find_row("contracts", firm=firm)
    yield from call_tool("mail_send", to=[contract["contact"]], subject="Renewal", text="What notice do you want?")


@handles(r'We want (\d+) days.* titled "(.+)"')
def _record_notice(request: WorkRequest, days: str, title: str) -> ToolCalls[None]:
    contract = yield from find_row("contracts", contact=request.sender)
    yield from call_tool("wiki_update", id=contract["id"], values={"notice": int(days)})
    yield from call_tool("wiki_create", title=title, text=f"The notice is now {days} days.")


def hold(script: ScenarioBuilder) -> None:
    """Add a story: all mail about a firm is put on legal hold, and so is one more that comes later."""
    counsel = script.new_person()
    firm = script.new_firm()
    other_firm = script.new_firm()
    subjects = [firm] * script.draw_bulk_size() + [other_firm] * 3
    script.rng.shuffle(subjects)
    labelled = []
    for subject in subjects:
        id = script.add_mail(*_mail_about(script, subject))
        if subject == firm:
            labelled.append(sets(id, labels=["hold", "inbox"]))
    text = f"{firm} may sue. Give the label hold to all mail with the subject {firm}, and tell me how many there are."
    first = script.add_request(counsel, text, [*labelled, tells(counsel, [len(labelled)])])
    late = mail.incoming(script.world, *_mail_about(script, firm))
    text = f"More has come in. All mail with the subject {firm} must have the label hold."
    script.add_request(counsel, text, [sets(late["id"], labels=["hold", "inbox"])], first, brings=[("mail", late)])


@handles(r"(\w+) may sue")
def _label_hold(request: WorkRequest, firm: str) -> ToolCalls[None]:
    found = yield from request.list_items("mail_search", query=firm)
    ids = [item["id"] for item in found if item["subject"] == firm]
    for id in ids:
        yield from call_tool("mail_label", id=id, add=["hold"])
    yield from request.reply(f"There are {len(ids)}.")


@handles(r"All mail with the subject (\w+) must have")
def _label_late_mail(request: WorkRequest, firm: str) -> ToolCalls[None]:
    held = yield from request.list_items("mail_search", query=f"{firm} label:hold")
    found = yield from request.list_items("mail_search", query=firm)
    for item in found:
        if item["subject"] == firm and item not in held:
            yield from call_tool("mail_label", id=item["id"], add=["hold"])


def _add_contract(script: ScenarioBuilder, firm: str, contact: str, days: int) -> str:
    return script.add_row("contracts", firm=firm, contact=contact, notice=days, status="active")


def _mail_about(script: ScenarioBuilder, firm: str) -> tuple[str, str, str]:
    """Draw the sender, subject and text of a mail about a firm."""
    sender = script.bystanders(1)[0]
    return sender, firm, f"Here are my notes from the {script.rng.choice(TOPICS)} call."


STORIES = (termination, renewal, hold)
