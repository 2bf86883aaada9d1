import pytest

from pmgp.formulas.parsing import parse


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ a*b + b:a + a", "Intercept; a; b; a:b"),
        ("y ~ 0 + (a + b):c", "a:c; b:c"),
        ("y ~ a*b - a:b - 1", "a; b"),
        (
            "y ~ s(x, by=g, k=9) + s(t, period='7D')",
            "Intercept; s(x, by=g); s(t, period=7D)",
        ),
        ("y ~ (x | g) + (0 + x | h) + (1 | k)", "Intercept; (1 + x | g); (0 + x | h); (1 | k)"),
        ("`a b` ~ te(`$x`, `import os`) + offset(e)", "Intercept; te($x, import os); offset(e)"),
    ],
)
def test_terms_are_named_as_they_are_written(formula, names):
    assert "; ".join(term.name for term in parse(formula).terms) == names


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x z", "Nothing joins 'z'"),
        ("y ~ x | g", "Nothing joins"),
        ("y ~ `x", "backtick is not closed"),
        ("", "cannot be read"),
        ("s(x)", "response first"),
        ("log(y) ~ x", r"log\(…\)"),
        ("y ~ print('ran')", r"print\(…\)"),
        ("y ~ {x + 1}", "Work out anything else"),
        ("y ~ s(x):z", r"s\(…\) where"),
        ("y ~ s(x, bs='cr')", "takes k, period, by"),
        ("y ~ s(x, k=2)", "3 or more"),
        ("y ~ s(x, period=-1)", "positive number"),
        ("y ~ s(x, z)", "one column"),
        ("y ~ s(x) + s(x, k=5)", "two terms"),
        ("y ~ (s(x) | g)", "before"),
        ("y ~ s(y)", "both sides"),
    ],
)
def test_what_has_no_meaning_is_refused_and_never_run(formula, message, capsys):
    with pytest.raises(ValueError, match=message):
        parse(formula)
    assert not capsys.readouterr().out
