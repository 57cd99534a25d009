"""deadreckon export DIR --onnx FILE"""

from pathlib import Path

from deadreckon.agents.catalogue import open_policy
from deadreckon.cli.flags import policy_settings
from deadreckon.cli.parsing import Parser, check_suffix
from deadreckon.wording import printable, typed


def main(arguments: list[str]) -> None:
    parser = Parser("export")
    parser.add_policy()
    parser.add_argument("--onnx", type=Path, required=True, metavar="FILE", help="ends in .onnx")
    options, flags = parser.parse_known_args(arguments)
    check_suffix(options.onnx, "--onnx", ".onnx")

    from deadreckon.policy.export import CHECKED_ROWS, export_onnx

    settings = policy_settings(options.dir, flags, options.trust)
    saved = open_policy(options.dir, trust=options.trust, step=options.step, settings=settings)
    for exported in export_onnx(saved, options.onnx):
        print(f"Model   {typed(exported.path)}")
        for role, kinds in ("Input ", exported.inputs), ("Output", exported.outputs):
            for name, kind in kinds.items():
                print(f"{role}  {printable(name)}: {kind}")
        print(
            f"In onnxruntime it agrees with the policy on {exported.agreeing} of {CHECKED_ROWS} "
            "random inputs."
        )
