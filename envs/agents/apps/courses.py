"""Courses, assignments, submissions and grades. In each course the agent is a `teacher` or a `student`."""

from ninefold.envs.agents.apps.toolkit import App, paged, select_fields
from ninefold.envs.agents.apps.world import DAY, ME, Record, World
from ninefold.envs.tools import tool
from ninefold.envs.types import ToolError


class CoursesApp(App):
    """The tools for courses."""

    @tool
    def courses_mine(self) -> Record:
        """List your courses, with your role in each."""
        return {course["id"]: course["role"] for course in self.world.every("course")}

    @tool
    def courses_enrol(self, course: str, person: str) -> Record:
        """Add a student to a course that you teach."""
        students = _course_with_role(self.world, course, "teacher")["students"]
        name = self.world.get("person", person.lower())["id"]
        if name in students:
            raise ToolError("enrolled already")
        self.world.update("course", course, {"students": sorted([*students, name])})
        return {"enrolled": name}

    @tool
    def courses_assignments(self, course: str, cursor: str | None = None) -> Record:
        """List a course's assignments."""
        self.world.get("course", course)  # Refuses an unknown one.
        shown = select_fields("title", "points", "due_day")
        return paged(self.world.every("assignment"), cursor, lambda each: each["course"] == course, shown)

    @tool
    def courses_submissions(self, assignment: str, cursor: str | None = None) -> Record:
        """List the work handed in for an assignment."""
        self.world.get("assignment", assignment)  # Refuses an unknown one.

        def wanted(submission: Record) -> bool:
            return submission["assignment"] == assignment and _is_visible(self.world, submission)

        return paged(self.world.every("submission"), cursor, wanted, select_fields("student", "grade"))

    @tool
    def courses_read(self, id: str) -> Record:
        """Show one submission."""
        submission = self.world.get("submission", id)
        if not _is_visible(self.world, submission):
            raise ToolError("permission denied")
        return submission

    @tool
    def courses_submit(self, assignment: str, text: str) -> Record:
        """Hand in your own work, until the end of its due day."""
        record = self.world.get("assignment", assignment)
        _course_with_role(self.world, record["course"], "student")
        if self.world.time // DAY > record["due_day"]:
            raise ToolError("the assignment is closed")
        fields = {"assignment": assignment, "student": ME, "text": text, "grade": None}
        return {"id": self.world.create("submission", fields)["id"]}

    @tool
    def courses_grade(self, id: str, points: int) -> Record:
        """Grade a submission."""
        submission = self.world.get("submission", id)
        assignment = self.world.get("assignment", submission["assignment"])
        _course_with_role(self.world, assignment["course"], "teacher")
        if not 0 <= points <= assignment["points"]:
            raise ToolError(f"a grade is from 0 to {assignment['points']}")
        self.world.update("submission", id, {"grade": points})
        return {"id": id}


def _course_with_role(world: World, id: str, role: str) -> Record:
    """Return a course, if the agent has this role in it."""
    course = world.get("course", id)
    if course["role"] != role:
        raise ToolError(f"permission denied: only a {role} can do that")
    return course


def _is_visible(world: World, submission: Record) -> bool:
    assignment = world.get("assignment", submission["assignment"])
    course = world.get("course", assignment["course"])
    return bool(course["role"] == "teacher" or submission["student"] == ME)
