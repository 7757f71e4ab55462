"""Write the tables and the chart of docs/benchmarks.md from saved results. Nothing is measured."""

import argparse
from pathlib import Path

from benchmarks import chart, table
from benchmarks.record import RESULTS, ROOT, Record


def publish(record: Record, in_docs: bool) -> None:
    if in_docs:
        page, picture = ROOT / "docs/benchmarks.md", ROOT / "docs/images/benchmarks.png"
        RESULTS.write_text(record.path.read_text())
    else:
        page, picture = record.path.with_suffix(".md"), record.path.with_suffix(".png")
        page.write_text(f"{table.START}\n{table.END}\n")
    chart.draw(record, picture)
    table.fill_page(page, table.render(record, picture.relative_to(page.parent).as_posix()))
    print(f"{record.machine}\n{table.summary(record.rows())}\nWrote {page} from {record.path}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    meaning = "a file in build/benchmarks, to replace docs/benchmarks.json (default: that file itself)"
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS, help=meaning)
    path = parser.parse_args().results
    if not path.is_file():
        parser.error(f"there are no results at {path}. Run python -m benchmarks.compare first.")
    publish(Record(path), in_docs=True)


if __name__ == "__main__":
    main()
