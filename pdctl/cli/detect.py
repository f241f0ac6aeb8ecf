import sys

from pdctl.cli.options import JsonOption, SysrootOption
from pdctl.cli.output import print_json, say

_ASCII_TREE = str.maketrans("├└│─", "|`|-")


def command(sysroot: SysrootOption = None, as_json: JsonOption = False) -> None:
    """Show the sockets, NUMA nodes, cores and accelerators that pdctl may use.

    \b
    Example:
      pdctl detect
      pdctl detect --sysroot ./dump --json
    """
    from pdctl.host import report
    from pdctl.host.detect import detect

    host = detect(sysroot)
    if as_json:
        print_json(report.as_json(host))
    else:
        tree = "\n".join(report.as_tree(host))
        say(tree if sys.stdout.encoding.lower().startswith("utf") else tree.translate(_ASCII_TREE))
