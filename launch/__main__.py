"""`python -m megadeep.launch` prints the folder that holds the launch scripts."""

from pathlib import Path

if __name__ == "__main__":
    print(Path(__file__).resolve().parent)
