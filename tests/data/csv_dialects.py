"""Writes tables in the CSV variants that spreadsheets and other tools export."""

CSV_DIALECTS = {
    "plain": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace("0.", "0,").replace("0,png", "0.png"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n"),
    "title": lambda text: "Study 2, second export\n\n" + text,
    "header case": lambda text: text.replace("label", "LABEL").replace("path", " Path").replace("pixel", "Pixel"),
    "windows paths": lambda text: text.replace("/", "\\"),
    "quotes": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
}


def write_table(path, rows, dialect="plain"):
    path.write_bytes(CSV_DIALECTS[dialect]("".join(",".join(map(str, row)) + "\n" for row in rows)).encode())
    return path
