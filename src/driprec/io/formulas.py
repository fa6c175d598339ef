"""Reversible escaping of CSV text that a spreadsheet would evaluate as a formula."""

import re

import polars as pl

# Text with leading apostrophes gets one more, so that unescaping is unambiguous.
_FORMULA = r"^'*\s*[=+\-@]"
_PLAIN_ID = r"^\+?[\w.-]*$"
_ID_COLUMN = re.compile(r"(?:.*_)?(?:user|item|domain)")


def _needs_escape(text: pl.Expr, column: str) -> pl.Expr:
    """Plain ids are exempt, so that other systems can join on them."""
    is_formula = text.str.contains(_FORMULA)
    return is_formula & ~text.str.contains(_PLAIN_ID) if _ID_COLUMN.fullmatch(column) else is_formula


def escape_formulas(text: pl.Expr, column: str) -> pl.Expr:
    return pl.when(_needs_escape(text, column)).then("'" + text).otherwise(text).alias(column)


def unescape_formulas(text: pl.Expr, column: str) -> pl.Expr:
    unescaped = text.str.strip_prefix("'")
    return pl.when(_needs_escape(unescaped, column)).then(unescaped).otherwise(text).alias(column)
