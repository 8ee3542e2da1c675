"""Installs one conda-forge package with its dependencies, on a machine with no conda tool.

usage: conda_install.py PREFIX SPEC [SHA256]

Every download is checked against the channel's index. SHA256 also pins the package itself.
"""

import asyncio
import sys

from rattler import MatchSpec, VirtualPackage, install, solve


async def main(prefix: str, spec: str, sha256: str = "") -> None:
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    wanted = MatchSpec(spec)
    package = next(record for record in records if wanted.matches(record))
    found = package.sha256.hex() if package.sha256 else "no hash"
    if sha256 and found != sha256:
        sys.exit(f"{package.file_name}: expected sha256 {sha256}, but the channel offers {found}")
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
