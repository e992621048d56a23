"""The web page's files, for a frozen program that runs a gateway."""

from PyInstaller.utils.hooks import collect_data_files

datas = collect_data_files("gateway")
