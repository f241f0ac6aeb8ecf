"""Every config, example and documented command stays valid. No pdctl or make command is run."""

import asyncio
import json
import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from urllib.parse import unquote

import pytest
import typer
import uvloop
import yaml
from markdown_it import MarkdownIt
from prometheus_client.parser import text_string_to_metric_families

from pdctl.cli.main import build_app
from pdctl.doctor.api import read_files
from pdctl.doctor.catalog import find_rule
from pdctl.doctor.judge import judge
from pdctl.engine.model_config import guess_model
from pdctl.plan.planner import make_plan
from pdctl.topology.load import load_topology, locate
from pdctl.topology.schema import Topology
from tests.plan.builders import SITE, cards, engine, machine
from tests.proxy.rig import rig

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *EXAMPLES.glob("**/*.md")])
TOPOLOGIES = sorted([*ROOT.glob("configs/*.yaml"), *EXAMPLES.glob("*/topology.yaml")])
REPORTS = {
    "xeon-two-socket": "xeon-1s.*.txt",
    "arc-b60-kubernetes": "arc-b60.*",
    "hybrid-desktop": "desktop-hybrid.*.*[gt]",
    "missing-cpu-op": "missing-cpu-op.log",
    "kunpeng-ascend": "kunpeng-ascend.env.txt",
}
PLACEHOLDER = re.compile(r"\b[A-Z][A-Z_]*\b|\.\.\.|\$")


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: str(path.relative_to(ROOT)))


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fences(page, *languages):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info in languages]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def calls(script, program):
    """The arguments of each call of `program` in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(rf"\b{program}\b", line):
            continue
        lexer = shlex.shlex(re.sub(r" \d>", " >", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = [";", *lexer]
        for index, (before, word) in enumerate(pairwise(words), 2):
            starts_command = re.fullmatch(r"[;|&(]+|\$|sudo|time|[A-Z_]+=.*", before)
            if starts_command and word in (program, f".venv/bin/{program}"):
                yield list(takewhile(lambda word: not re.fullmatch(r"[;|&()<>]+", word), words[index:]))


@cache
def cli():
    return typer.main.get_command(build_app())


def check_pdctl(arguments, *, is_whole):
    """A command in running text may leave out what is required, and so is not `is_whole`."""
    command = cli()
    if arguments[:1] == ["bench"] and not {"run", "kv", "report"}.intersection(arguments[1:2]):
        arguments = ["bench", "run", *arguments[1:]]
    while arguments and hasattr(command, "commands") and not arguments[0].startswith("-"):
        if PLACEHOLDER.match(arguments[0]):
            return
        command, arguments = command.commands[arguments[0]], arguments[1:]
    context = command.context_class(command, help_option_names=["-h", "--help"])
    options = {name for param in command.get_params(context) for name in (*param.opts, *param.secondary_opts)}
    assert {word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)} <= options
    for option, value in pairwise(arguments):
        if PLACEHOLDER.search(value):
            continue
        if option == "--set":
            load_topology(None, "some/model", [value])
        elif option in ("-t", "--topology") and (value.startswith("examples/") or "." not in value):
            locate(value)
    acts_when_parsed = any(word.endswith("-completion") for word in arguments)
    if is_whole and arguments and not acts_when_parsed and not any(map(PLACEHOLDER.fullmatch, arguments)):
        with suppress(typer.Exit):  # --help and --version
            command.make_context("pdctl", list(arguments))


def check_make(arguments):
    makefile = (ROOT / "Makefile").read_text()
    for word in arguments:
        name, is_variable, _ = word.partition("=")
        if not word.startswith("-") and (is_variable or not PLACEHOLDER.match(word)):
            assert re.search(rf"(?m)^{re.escape(name)}:|\$[({{]{re.escape(name)}\b|^{name} \?=", makefile), (
                word
            )


@each("page", PAGES)
def test_documented_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for is_whole, scripts in ((True, fences(page, "sh", "bash", "console")), (False, spans(page))):
        for script in scripts:
            for arguments in calls(script, "pdctl"):
                print("pdctl", *arguments)  # shown if it fails
                check_pdctl(arguments, is_whole=is_whole)
            for arguments in calls(script, "make"):
                check_make(arguments)


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("pdctl upp", "upp"),
        ("true | A=1 pdctl export systemd \\\n --topolgy x > file", "topolgy"),
        ("pdctl up --set decode.replica_count=2  # a comment", "replica_count"),
        ("pdctl up -t three-socket", "three-socket"),
        ("pdctl install --platform tpu", "tpu"),
    ],
)
def test_a_wrong_command_would_be_noticed(script, error):
    (arguments,) = calls(script, "pdctl")
    with pytest.raises(Exception, match=error):
        check_pdctl(arguments, is_whole=True)


@each("page", PAGES)
def test_documented_topologies_load(page, tmp_path):
    for text in fences(page, "yaml"):
        documents = [document for document in yaml.safe_load_all(text) if isinstance(document, dict)]
        if len(documents) == 1 and "apiVersion" not in text and documents[0].keys() & Topology.model_fields:
            (tmp_path / "topology.yaml").write_text(text, encoding="utf-8")
            assert load_topology(str(tmp_path / "topology.yaml"), "some/model").roles


def anchors(page):
    titles = (text.content for tag, text in pairwise(tokens(page)) if tag.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each("page", PAGES)
def test_links_and_source_paths_lead_somewhere(page):
    for token in tokens(page):
        link = token.attrGet("href") or token.attrGet("src")
        if link and not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), link
            assert not anchor or target.suffix != ".md" or anchor in anchors(target), link
    paths = [span for span in spans(page) if re.fullmatch(r"(pdctl|tests|docs|configs)/[a-z_/.-]*", span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each("file", TOPOLOGIES)
def test_every_topology_gets_a_plan_without_warnings(file):
    topology = load_topology(str(file))
    devices = () if topology.platform in ("auto", "cpu") else cards(topology.platform, 0, 1)
    host = machine(sockets=2, cores=32, gib=256, devices=devices)
    made = make_plan(topology, host, engine(), guess_model(topology.model), SITE)
    assert ({instance.role for instance in made.instances}, made.warnings) == (set(topology.roles), ())


def quoted_rules(example):
    return set(
        re.findall(r"(?m)\[([a-z0-9-]+)\]$", "".join(fences(EXAMPLES / example / "README.md", "text")))
    )


@pytest.mark.slow
@pytest.mark.parametrize("example", REPORTS)
def test_the_examples_quote_real_rules(example):
    assert [find_rule(rule_id) for rule_id in quoted_rules(example)]


@pytest.mark.slow
@pytest.mark.parametrize("example", REPORTS)
def test_doctor_says_what_the_examples_quote(example, shared):
    files = sorted((shared / "reference").glob(REPORTS[example]))
    found = {finding.id for file in files for finding in judge(read_files([str(file)]))}
    assert quoted_rules(example) <= found


@pytest.mark.slow
def test_the_dashboard_asks_only_for_what_the_proxy_shows():
    async def scrape():
        async with rig() as proxy:
            await proxy.answer()
            return (await proxy.get("/metrics"))[1]

    families = text_string_to_metric_families(uvloop.run(scrape()))
    labels = {sample.name: {"instance", *sample.labels} for family in families for sample in family.samples}
    panels = json.loads((EXAMPLES / "grafana/dashboard.json").read_text())["panels"]
    # The engines' own metrics are checked against real vLLM.
    targets = [target for panel in panels for target in panel["targets"] if "vllm:" not in target["expr"]]
    assert targets
    for target in targets:
        (metric,) = re.findall(r"(\w+)\{", target["expr"])
        used = {
            *re.findall(r"by \((\w+)\)", target["expr"]),
            *re.findall(r"\{\{(\w+)", target["legendFormat"]),
        }
        assert used <= labels[metric], target


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "client", "requests"),
    [("sh", "curl.sh", 2), (sys.executable, "chat.py", 1)],
    ids=["sh", "py"],
)
def test_the_clients_get_answers_through_the_proxy(program, client, requests):
    if client == "curl.sh" and not shutil.which("curl"):
        pytest.skip("curl is not installed")

    async def run():
        async with rig(api_key="secret") as proxy:
            env = {"OPENAI_BASE_URL": f"http://127.0.0.1:{proxy.port}/v1", "OPENAI_API_KEY": "secret"}
            process = await asyncio.create_subprocess_exec(
                program,
                EXAMPLES / "clients" / client,
                env={**os.environ, **env, "no_proxy": "*"},
                stdout=asyncio.subprocess.PIPE,
            )
            output, _ = await process.communicate()
            return process.returncode, bool(output.strip()), await proxy.metric("pdctl_handovers_total")

    assert uvloop.run(run()) == (0, True, requests)
