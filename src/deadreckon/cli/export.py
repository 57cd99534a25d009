"""deadreckon export DIR --onnx FILE"""

from pathlib import Path

from deadreckon.agents.catalogue import open_policy
from deadreckon.cli.parsing import Parser
from deadreckon.cli.wording import printable, typed
from deadreckon.errors import InputError


def main(arguments: list[str]) -> None:
    parser = Parser("export")
    parser.add_argument("dir", type=Path, help="a run, its policy/ folder, or hf://OWNER/NAME")
    parser.add_argument("--onnx", type=Path, required=True, metavar="FILE", help="ends in .onnx")
    parser.add_trust()
    options = parser.read(arguments)
    if options.onnx.suffix.lower() != ".onnx" or options.onnx.is_dir():
        raise InputError(f"--onnx takes a file that ends in .onnx, not {options.onnx}.")

    from deadreckon.policy.export import CHECKED_OBSERVATIONS, export_onnx

    exported = export_onnx(open_policy(options.dir, trust=options.trust), options.onnx)
    print(f"Model   {typed(options.onnx)}")
    for name, kind in exported.inputs.items():
        print(f"Input   {printable(name)}: {kind}")
    print(f"Output  action: {exported.action}")
    print(
        f"In onnxruntime it acts as the policy does on {exported.agreeing} of "
        f"{CHECKED_OBSERVATIONS} random observations."
    )
