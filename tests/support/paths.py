from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "fixtures" / "checkpoints"
EXPORTS = ROOT / "fixtures" / "exports"
CHECKPOINT_NAMES = sorted(path.name for path in CHECKPOINTS.iterdir())
