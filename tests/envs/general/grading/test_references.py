"""For each kind of reference, answers that must score 1 and answers that must not. The labels are model-labelled."""

# ruff: noqa: RUF001

import pytest

from ninefold.envs.general.grading.grader import grade

FISH = "Which is a fish?\n(A) owl\n(B) ant\n(C) cod\n(D) elk\nEnd your reply with `Answer:` and the answer alone."
INLINE_FISH = "Which is a fish? (A) owl (B) ant (C) cod (D) elk"

# Each row is a question, its reference, right answers and wrong ones. " | " separates the answers.
ANSWERS = [
    # Plain values
    ("What is 6 x 7?", "42", r"42.0 | 6*7 = 42 | 6 \times 7 = 42 | 6 x 7 = 42 | 42 = 6*7 | 84/2 = 42 | 42 (6*7)", ""),
    ("What is 6 x 7?", "42", "forty-two | n = 42 | The product of 6 and 7 is 42 | 42, because 6*7 = 42 | `42`", ""),
    ("", "42", "", r"6*7 | 6 x 7 | 6×7 | 6 \cdot 7 | 84/2 | \frac{84}{2} | 42/1 | 40+2 | 43-1 | (6)(7) | 6(7) | 42+0"),
    ("", "42", "", "6 times 7 | twice 21 | 41 = 42 | x = 6*7 | 42 = 41 | 42! | 42^2 | 42 squared | 42 (41) | -42"),
    (
        "",
        "4",
        "+4 | 4th | 004",
        r"\sqrt{16} | sqrt(16) | √16 | 2^2 | 2**2 | 2² | \log_2 16 | \lvert -4 \rvert | 4 times 4",
    ),
    ("", "100", r"1e2 | 1 \times 10^2", r"10^2 | \binom{100}{1} | 50*2"),
    ("", "0.75", r"3/4 | \dfrac34 | 75\% | 3/4 or 0.75 | 0.75 (75%) | \frac{3}{4} = 0.75 | 3/4, i.e. 0.75", "1-0.25"),
    (
        "",
        r"\frac{1}{3}",
        r"1/3 | \frac13 \approx 0.33 | 1/3 (about 33.3%) | 0.33333333",
        "0.33 | 1/3 or 0.5 | 1/3 ≈ 0.5",
    ),
    ("", "3.14", r"\pi \approx 3.14 | 3.14159 ≈ 3.14 | about 3.14", r"\pi | 3.1 or 3.14 | 3.141"),
    ("", r"-\frac{3}{2}", r"-1.5 | \frac{-3}{2} | -1\frac{1}{2} | - \frac{3}{2}", "1.5"),
    ("", "3.5", r"3 and a half | 3\frac12 | 3½ | 7/2", "3 | 3 + 1/2"),
    (
        "",
        "3",
        "three | 3 pens | 3 (three)",
        "3 and a half | 3 and a third | 3 thousand | 3, four | 3k | 3+ | 3 or more",
    ),
    ("Simplify 6/8.", "3/4", r"\frac{3}{4}", r"6/8 | \frac{6}{8} | 12/16"),
    (r"Write \frac{3}{4} as a decimal.", "0.75", ".75", "3/4"),
    ("4 people share 10 cakes. How many each?", "2.5", "5/2", "10/4"),
    ("Solve 2x = 8.", "4", "x = 4 | 4 = x", "2x = 4 | x = 8/2 | x = 3, x = 4 | x > 4 | x != 4"),
    ("Find m + n.", "17", "m + n = 17", "m - n = 17"),
    ("", "18", "", "18. Or maybe 19 | 18. It is 19 | 17. 18 | 18 (or 19) | 18, 19 | 18/19 | cannot be 18 | up to 18"),
    ("What is b?", "3", "[3] | 3-year-old", "3 - 3 | 3 + 3 | 3/3 | 3b = 3"),
    ("Tom has 6 bags of 10 pears. How many pears?", "60", "60", "6×10^1 | 6e1 | 6 * 10"),
    ("Share $450 among 1,000 people.", "0.45", "4.5e-1", r"450 \times 10^{-3}"),
    ("What is 25 + 35?", "60", "6×10^1", ""),
    ("Give 6 x 100 in scientific notation.", "600", "6×10^2", ""),
    ("What is 3 * 10^2?", "300", "300", "3 * 10^2"),
    ("Ada has 5 eggs. She sells 2, then finds 2.", "5", "Ada has 5 eggs", "Ada has 5 eggs. She sells 2, and so on"),
    ("What is 9/4?", "2.25", "9/4 = 2.25", r"9/4 | \frac{9}{4}"),
    ("Calculate 9 / 4", "2.25", "2.250", "9/4"),
    ("4 people share $9. How much does each get?", "2.25", "$2.25", "9/4"),
    ("4 people share 9 cakes in 1 day. How many each?", "2.25", "2 1/4", "9/4"),
    ("4 people share 9 cakes. How many each?", r"\frac{9}{4}", "9/4", ""),
    ("What share of 4 pears is 3 pears?", "0.75", "3/4", ""),
    ("What fraction of 4 is 3?", "0.75", "3/4", ""),
    ("What is the ratio of 3 to 4?", "0.75", "3/4", ""),
    ("3 of 4 balls are red. What is the probability of red?", "0.75", "3/4", ""),
    ("Solve 4x = 9.", "2.25", "x = 9/4", ""),
    ("Write forty-two in digits.", "42", "42", "forty-two | Forty two"),
    ("Write 42 in words.", "forty-two", "Forty two", "42"),
    ("Find $m + n$.", "025", "25 | 025", "250"),
    ("Find the door's code.", "025", "025", "25"),
    ("", "007", "007 | The code is 007", "7 | 07"),
    ("", "42", "42 (6 x 7)", "42 (6 x 8) | 41 (6 x 7)"),
    ("", "18", "18 (9 eggs at $2 each) | $18 (9 eggs at $2 each)", "18 (19 eggs) | 18 (19 and 20) | 18 (17 to 19)"),
    ("", "18", "", "9 (18 eggs for 2 days) | 18 (or 19 eggs at $2 each) | 18 (19 if he has 2 hens)"),
    ("", r"\frac13", r"0.\overline{3} | .\bar3 | 0.3\overline{33}", r"0.\overline{6} | 0.\overline{30}"),
    ("", r"-1.1\overline{6}", "-7/6", "-1.16"),
    (r"Express $0.\overline{3}$ as a fraction.", r"\frac13", "1/3", r"0.\overline{3}"),
    # Very large and very small values
    ("", "2.5e8", r"2.5 \times 10^{8} | 2.5×10⁸ m | 2.5*10^8 | 2.5 x 10^8 | 2.5E+08 | 250 million", "2.5 | 2.5e7"),
    ("", "1e-8", r"10^{-8} | 0.00000001", r"0 | 10^{-9} | 2e-8"),
    ("", r"6.6 \times 10^{-34} \mathrm{~J} \cdot \mathrm{s}", "6.6e-34 | 6.6e-34 J s", "6.6e-33 | 0 | 6.6e-34 J"),
    ("", r"\frac{1}{2^{99}}", "2^{-99}", "2^{-98} | 0 | 0.0000000"),
    ("", r"10^{-20}\pi", r"\frac{\pi}{10^{20}}", r"10^{-21}\pi"),
    ("", "0.0000001x", "x/10000000", "0.0000002x"),
    # Units and variables
    ("", "9.8 m/s^2", r"9.8 | 9.8 m/s² | 9.8\,\mathrm{m\,s^{-2}} | 9.8 meters per second squared", "9.8 m | 9.8 m/s"),
    ("", "9.8", r"9.8 m/s^2 | 9.8 \text{ kg} \cdot \text{m}^2 | 9.8 J/(mol K) | 9.8 N | 9.8^\circ", "9.8 x | 9.8 i"),
    ("", "60 km/h", "60 kph | 60 kilometers per hour | 60 in total", "60 mph | 60 km"),
    ("", "5 mW", "5", "5 MW"),
    ("", "25 °C", r"25^\circ \text{C} | 25 degrees Celsius | 25°", "25 °F | 25 K"),
    ("", "$18", "18 dollars | $18 per day | 18 USD", "18 cents | €18"),
    ("", "2", "2 hours (120 minutes) | 2 hours = 120 minutes", r"2 hours (3 minutes) | 2 ab | 2 \pi | 2 sin x | 2e"),
    ("Simplify 2m + 4m.", "6m", r"6 m | 6 \cdot m", "6 | 2m + 4m | 4m+2m | 6 meters"),
    ("Simplify 2m + 4 - 2m.", "4", "4", "4m | 4 m"),
    ("A mass $m$ falls. How far?", "4", r"4 \text{ m}", ""),
    ("", r"\frac{1}{2} m", "m/2", r"\frac{1}{2}"),
    ("", "2 g h", "2gh", "2"),
    # Expressions
    (
        "",
        r"2\sqrt{3}",
        r"\sqrt{12} | 2√3 | 2*sqrt(3) | 2\sqrt3 \text{ cm} | 2\sqrt{3} \approx 3.46 | 3.4641016",
        "3.46",
    ),
    (
        "",
        r"2\sqrt{3}",
        r"The side $AB$ is $2\sqrt{3}$ units long",
        r"\sqrt{4 \cdot 3} | not 2\sqrt{3} | 2\sqrt{3} or 3",
    ),
    (r"Simplify $\sqrt{12}$.", r"2\sqrt{3}", r"\sqrt{12} = 2\sqrt{3}", r"\sqrt{12}"),
    ("", r"25\pi", r"25π | 25 pi | 25\pi cm^2 | A = 25\pi", r"\pi \cdot 5^2 | 25"),
    ("Factor x^2-1.", "(x-1)(x+1)", "(1+x)(x-1) | x^2-1 = (x+1)(x-1)", "x^2 - 1 | -1+x^2 | 1*(x^2-1) | x*x-1"),
    ("Factor x^4-1.", "(x-1)(x+1)(x^2+1)", "(x^2+1)(x+1)(x-1)", "(x^2-1)(x^2+1)"),
    ("Expand $(x+1)^2$.", "x^2+2x+1", "1 + 2x + x^2 | x**2 + 2*x + 1", "(x+1)^2 | (x+1)(x+1)"),
    ("Differentiate x^3.", "3x^2", "The derivative of x^3 is 3x^2 | f'(x) = 3x^2", r"\frac{d}{dx} x^3 | 3X^2"),
    ("", r"\frac{M}{m}", "M/m", r"m/M | \frac{m}{m} | 1"),
    ("", "6y", "6 y", "2y + 4y"),
    ("", r"\frac{3\pi}{4}", r"0.75\pi", r"\frac{\pi}{2} + \frac{\pi}{4}"),
    ("Give the area in terms of x and y.", "xy", r"yx | x \cdot y", "x + y"),
    ("", "x^2 + y^2 = -1", "y^2 + x^2 + 1 = 0", "x^2 + y^2 = -2"),
    ("", "v_0", "v_{0}", "V_0"),
    ("", "R", "$R$", "r"),
    ("", "3+4i", "4i + 3", "3 | 3-4i"),
    ("", "2^{10}", "1024", "1000"),
    (
        "",
        r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
        r"\begin{bmatrix}1\\2\end{bmatrix}",
        r"\begin{pmatrix}2\\1\end{pmatrix}",
    ),
    # Equations and inequalities
    ("", "x=4", "4 | x = 4.0 | 4 = x | The line is x = 4", "y=4 | X=4 | 2x=8 | x+y=4 | x = 2+2 | 4 = y"),
    ("", "y = 2x + 1", "2x+1 | y = 1 + 2x | 2x - y + 1 = 0", "z = 2x + 1 | x = 2y + 1"),
    ("", "x + y = 3", "y = 3 - x", "3 | x - y = 3"),
    ("Solve 2x > 6.", "x > 3", r"3 < x | (3, \infty)", r"2x > 6 | x \ge 3 | y > 3 | 3"),
    ("", r"(-\infty, 1) \cup (2, \infty)", r"(2,\infty) \cup (-\infty,1)", r"(-\infty, 1] \cup (2, \infty)"),
    ("", r"x < 1 \text{ or } x > 2", "x > 2 or x < 1", "x < 1"),
    # Lists, sets, tuples and intervals
    (
        "",
        "3, 8",
        r"8,3 | 8 and 3 | x = 3 or x = 8 | \{8, 3\} | The roots are 8 and 3",
        "3, 8, 9 | 3, 3 | 1+2, 8 | (8, 3)",
    ),
    ("", "$69$,$84$", "84, 69", "6984"),
    ("", "120, 360", "120,360 | 360, 120", "120360"),
    ("", r"\pm 2", "2, -2 | x = ±2", "2"),
    ("", r"1+\sqrt{2}, 1-\sqrt{2}", r"1 \pm \sqrt{2}", r"1+\sqrt{2}"),
    ("", "red, green, blue", 'Blue, red, and green | "green", "red", "blue"', "red, green | red or green or blue"),
    ("Sort 8, 3 and 5.", "3, 5, 8", "3,5,8 | [3, 5, 8]", "8, 3, 5"),
    ("List them from oldest to youngest.", "Ann, Bo", "Ann and Bo", "Bo, Ann"),
    ("Write 1, 2, 3 backwards.", "3, 2, 1", "3,2,1", "1, 2, 3"),
    ("Write 1, 2, 3 in reverse.", "3, 2, 1", "3,2,1", "1, 2, 3"),
    ("What does reversing 1, 2, 3 give?", "3, 2, 1", "3,2,1", "1, 2, 3"),
    ("List the roots in any order.", "3, 8", "8, 3", ""),
    ("", "(3, 4)", r"\left(3,4\right) | (x, y) = (3, 4) | y = 4, x = 3 | 3, 4", r"(4, 3) | 4, 3 | [3, 4] | \{3, 4\}"),
    ("", "[1, 2)", r"x \in [1, 2) | 1 \le x < 2", "[1, 2] | (1, 2) | 1, 2"),
    ("", "(1,2), (3,4)", "(3, 4) and (1, 2)", "(2, 1), (3, 4)"),
    ("", "x=3, y=4", "y=4, x=3 | (3, 4)", "x=4, y=3 | 4, 3"),
    # Formulas, dates and codes
    ("", "C6H12O6", r"C_6H_{12}O_6 | C₆H₁₂O₆ | \text{C}_6\text{H}_{12}\text{O}_6 | \ce{C6H12O6}", "C12H6O6 | 432CHO"),
    ("", r"\mathrm{H_2O}", "H2O | h2o | The formula is H2O", "HO2 | 2HO | H2O or CO2 | It is not H2O"),
    ("", "NaCl", r"\text{Na}\text{Cl}", "ClNa"),
    ("", "2H2 + O2 -> 2H2O", "2H₂ + O₂ → 2H₂O", "2H2O -> 2H2 + O2"),
    ("", "Fe^{3+}", "Fe3+ | Fe³⁺", "Fe2+"),
    ("What is the symbol of cobalt?", "Co", "Co", "CO"),
    ("", "01/03/2020", "1/3/2020 | January 3, 2020 | 3rd Jan 2020 | 2020-01-03", "03/01/2020 | 2/6/2020 | 2020"),
    ("", "2020-01-03", "The date is 2020-01-03", "2020-03-01 | 2016 | 2020-01-03 or 2020-01-04"),
    ("", "3:30 PM", "3:30 p.m. | 15:30 | 3:30", "3:30 AM | 1:10"),
    ("What is the ratio?", "2:3", "2 : 3 | 2/3", "3:2"),
    ("", "1914-1918", "1914 - 1918", "-4 | 1915-1919"),
    ("", "101_2", "101_{2} | 101", "5 | 110_2"),
    # Words and labels
    ("", "Paris", "'Paris' | “Paris” | *Paris* | \\text{Paris} | Paris! | Paris, because it is the capital", "Pairs"),
    (
        "",
        "Paris",
        "",
        "Paris or Lyon | Paris, Lyon | Paris (or Lyon) | Paris. Lyon. Nice | Paris/Lyon | Paris. No, Lyon",
    ),
    ("", "São Paulo", "sao paulo", "Paulo"),
    ("", "St. Mary's", "St Marys", "Mary"),
    ("", "X-ray", "x ray", "ray-X"),
    ("", "*", "*", "+"),
    ("", "C++", "c++", "C | C#"),
    ("", "10 Downing Street", "10 downing street", "10"),
    ("", "yes", "Yes. | Yes, it is", "no | yes and no | yes/no | Yes, no | Yes, but no"),
    ("", "] ) >", "])>", ") ] >"),
    # Multiple choice
    (
        FISH,
        "(C) cod",
        "C | c | (C) | C) cod | **C** | cod | Option C | cod (C) | C (cod) | C. Cod is a fish",
        "A | owl",
    ),
    (FISH, "(C) cod", "C, because it has gills | The best option is (C)", "C. owl | C, D | C and D | C/D | CD | not C"),
    (FISH, "(C) cod", "", "(C) cod (D) elk | cod, elk | C. cod or elk | C. It is the owl | c, d, a, b"),
    (INLINE_FISH, "C", r"cod | (c) cod | \text{(C)}", "C. D. A. B. | C) owl | (C), (A) | C A B D"),
    ("Which is 6*7? A)41 B)42 C)43", "B", "42 | B)42", "6*7 | B) 43"),
    ("", "A", "A. owl", "A, B | A. B. C. | a, b, c | A few of them"),
]
CASES = [
    pytest.param(question, expected, answer, score, id=f"{answer} for {expected}")
    for question, expected, right, wrong in ANSWERS
    for answers, score in ((right, 1), (wrong, 0))
    for answer in answers.split(" | ")
    if answer
]


@pytest.mark.parametrize(("question", "expected", "answer", "score"), CASES)
def test_an_answer_scores_the_same_however_it_is_marked(question, expected, answer, score):
    replies = [f"Answer: {answer}", f"So $\\boxed{{{answer}}}$.", f"<answer>{answer}</answer>"]
    verdicts = [grade(reply, expected, question) for reply in replies]
    assert [(verdict.score, verdict.unreadable) for verdict in verdicts] == [(score, False)] * len(replies)


def test_every_reference_is_its_own_answer():
    for question, expected, _, _ in ANSWERS:
        assert grade(f"Answer: {expected}", expected, question).passed, expected


@pytest.mark.parametrize(
    ("earlier", "score"),
    [("Step 1 answer", 1), ("Sub-answer", 1), ("Intermediate answer", 1), ("Answer", 0)],
)
def test_a_result_marked_as_a_step_is_no_second_answer(earlier, score):
    assert grade(f"{earlier}: 9\nFinal answer: 18", "18").score == score
    assert grade(f"{earlier}: 9\nFinal answer: 18", "9").score == 0


TICKET = "Message: The box was empty. It is urgent.\nIs this message about billing or delivery?"
CAPITAL = "What is the capital of France?"


@pytest.mark.parametrize(
    ("question", "expected", "reply", "score", "unreadable"),
    [
        (TICKET, "delivery", "This message is about delivery.", 1, False),
        (TICKET, "delivery", 'It is urgent. So the category is "Delivery".', 1, False),
        (TICKET, "delivery", "Answer: The message is about delivery.", 1, False),
        (TICKET, "delivery", "Answer: delivery\nThe box was empty.", 1, False),
        (TICKET, "delivery", "This message is about billing.", 0, False),
        (TICKET, "delivery", "It is about billing. It is about delivery.", 0, False),
        (TICKET, "delivery", "Answer: delivery\nThis message is about billing.", 0, False),
        (TICKET, "delivery", "It is about billing, it is about delivery.", 0, True),
        (TICKET, "delivery", "This message is not about delivery.", 0, True),
        (TICKET, "delivery", "This message is about billing or about delivery.", 0, True),
        (TICKET, "delivery", "This message is about delivery?", 0, True),
        (TICKET, "delivery", "I wonder if this message is about delivery.", 0, True),
        (TICKET, "delivery", "This message is urgent.", 0, True),
        (CAPITAL, "Paris", "The capital of France is **Paris**.", 1, False),
        (CAPITAL, "Paris", "The capital of France is Lyon.", 0, False),
        (CAPITAL, "Paris", "The capital is Lyon. The capital is Paris.", 0, False),
        (CAPITAL, "Paris", "The capital is Lyon. Its rival is Paris.", 0, True),
        (CAPITAL, "Paris", "The capital of France is near Paris.", 0, True),
        ("The old capital is Paris. Which city is on the Seine?", "Paris", "The old capital is Paris.", 0, True),
    ],
)
def test_words_may_be_given_in_one_clause_about_the_questions_subject(question, expected, reply, score, unreadable):
    verdict = grade(reply, expected, question)
    assert (verdict.score, verdict.unreadable) == (score, unreadable)
