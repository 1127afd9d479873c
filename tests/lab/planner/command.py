import json

from click.testing import CliRunner

from baton.main import main


def run(args):
    return CliRunner().invoke(main, ["plan", *args.split()])


def plan(args):
    result = run(f"{args} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
