"""Choose a benchmark's sections on the command line, and print its results as Markdown tables."""

import argparse


def create_parser(description, sections=()):
    """Return a parser whose `sections` argument defaults to all of `sections`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if sections:
        names = list(sections)
        parser.add_argument("sections", nargs="*", choices=names, default=names)
    return parser


def run_sections(description, sections):
    """Call each function of the `sections` mapping that the command line names."""
    for name in create_parser(description, sections).parse_args().sections:
        sections[name]()


def print_header(*titles, caption=None):
    print(f"\n{caption}\n" if caption else "")
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table(titles, rows):
    print_header(*titles)
    for cells in rows:
        print_row(*cells)


def format_number(value):
    """Format `value` with two or three significant digits and no exponent."""
    decimal_count = 0 if value >= 100 else 1 if value >= 1 else 2 if value >= 0.1 else 3
    return f"{value:,.{decimal_count}f}"


def format_milliseconds(seconds):
    return format_number(1e3 * seconds)


def format_ratio(ratio):
    return f"{format_number(ratio)}x"
