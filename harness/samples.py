"""Writes small files of each binary type, from their specifications."""

import struct
import zipfile
import zlib
from xml.sax.saxutils import escape

RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
NAMESPACES = " ".join(
    [f'xmlns:r="{RELATIONSHIPS}"']
    + [
        f'xmlns:{prefix}="urn:{prefix}"'
        for prefix in ("a", "mc", "office", "p", "table", "text", "w", "m", "draw", "style")
    ]
)


def archive(path, parts):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in parts.items():
            file.writestr(name, content)
    return path


def xml(root, content):
    return f"<{root} {NAMESPACES}>{content}</{root}>"


def rels(*links):
    """Each link is a kind and a target. Their ids are r0, r1 and so on."""
    items = (
        f'<Relationship Id="r{index}" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for index, (kind, target) in enumerate(links)
    )
    return xml("Relationships", "".join(items))


def word_paragraph(text, style=None):
    properties = f'<w:pPr><w:pStyle w:val="{style}"/></w:pPr>' if style else ""
    return f"<w:p>{properties}<w:r><w:t>{text}</w:t></w:r></w:p>"


def docx(path, body, link="", **related):
    """The address `link` takes the id after those of the `related` parts."""
    parts = {f"word/{kind}.xml": xml(f"w:{kind}", content) for kind, content in related.items()}
    parts["_rels/.rels"] = rels(("officeDocument", "word/document.xml"))
    parts["word/_rels/document.xml.rels"] = rels(*((kind, f"{kind}.xml") for kind in related), ("hyperlink", link))
    parts["word/document.xml"] = xml("w:document", f"<w:body>{body}</w:body>")
    return archive(path, parts)


def shape(text, x, y, ink=None, fill=None):
    """A rectangle of 40 by 8 on a slide of 100 by 100."""
    ink, fill = (f'<a:solidFill><a:srgbClr val="{colour}"/></a:solidFill>' * bool(colour) for colour in (ink, fill))
    place = f'<a:xfrm><a:off x="{x}" y="{y}"/><a:ext cx="40" cy="8"/></a:xfrm><a:prstGeom prst="rect"/>'
    run = f"<a:r><a:rPr>{ink}</a:rPr><a:t>{text}</a:t></a:r>"
    return f"<p:sp><p:spPr>{place}{fill}</p:spPr><p:txBody><a:p>{run}</a:p></p:txBody></p:sp>"


def pptx(path, *slides):
    listed = "".join(f'<p:sldId r:id="r{index}"/>' for index in range(len(slides)))
    parts = {f"ppt/{index}.xml": xml("p:sld", slide) for index, slide in enumerate(slides)}
    parts["ppt/presentation.xml"] = xml("p:presentation", f'{listed}<p:sldSz cx="100" cy="100"/>')
    parts["ppt/_rels/presentation.xml.rels"] = rels(*(("slide", f"{index}.xml") for index in range(len(slides))))
    return archive(path, parts)


def sheet_rows(rows):
    cells = ("".join(f'<c t="inlineStr"><is><t>{escape(cell)}</t></is></c>' for cell in row) for row in rows)
    return "".join(f"<row>{row}</row>" for row in cells)


def xlsx(path, sheets, strings="", styles="", properties=""):
    """`sheets` maps names to the XML of their rows."""
    listed = "".join(f'<sheet name="{name}" r:id="r{index}"/>' for index, name in enumerate(sheets))
    links = [("worksheet", f"/xl/{index}.xml") for index in range(len(sheets))]
    parts = {
        f"xl/{index}.xml": xml("worksheet", f"<sheetData>{rows}</sheetData>")
        for index, rows in enumerate(sheets.values())
    }
    parts["xl/workbook.xml"] = xml("workbook", f"{properties}<sheets>{listed}</sheets>")
    parts["xl/_rels/workbook.xml.rels"] = rels(*links, ("sharedStrings", "strings.xml"), ("styles", "styles.xml"))
    parts["xl/strings.xml"] = xml("sst", strings)
    parts["xl/styles.xml"] = xml("styleSheet", styles)
    return archive(path, parts)


def xls(path, rows, encrypted=False):
    """A BIFF8 workbook with one sheet. A float is written as a date, an int as a number."""

    def record(code, data=b""):
        return struct.pack("<HH", code, len(data)) + data

    def begin(kind):
        return record(0x809, struct.pack("<HHHHII", 0x600, kind, 0, 1997, 0, 0))

    def cell(row, column, value):
        if isinstance(value, str):
            return record(0x204, struct.pack("<HHHHB", row, column, 0, len(value), 1) + value.encode("utf-16-le"))
        return record(0x203, struct.pack("<HHHd", row, column, isinstance(value, float), value))

    def book(sheet_at):
        styles = b"".join(record(0xE0, struct.pack("<HHH14x", 0, key, 0xFFF4)) for key in (0, 14))
        sheet = record(0x85, struct.pack("<IHBB", sheet_at, 0, 5, 0) + b"Staff")
        return begin(5) + (record(0x2F, bytes(6)) if encrypted else b"") + styles + sheet + record(0x0A)

    cells = b"".join(cell(r, c, value) for r, row in enumerate(rows) for c, value in enumerate(row))
    path.write_bytes(book(len(book(0))) + begin(0x10) + cells + record(0x0A))
    return path


def opendocument(path, kind, body, manifest=""):
    content = xml("office:document-content", f"<office:body><office:{kind}>{body}</office:{kind}></office:body>")
    return archive(path, {"content.xml": content, "META-INF/manifest.xml": xml("manifest", manifest)})


def epub(path, chapters, encrypted=None):
    """`chapters` maps file names to their bodies, or to None for one that is listed and absent."""
    items = [f'<item id="c{i}" href="{name.replace(" ", "%20")}"/>' for i, name in enumerate(chapters)]
    spine = "".join(f'<itemref idref="c{i}"/>' for i in range(len(chapters)))
    parts = {
        f"book/{name}": body and f'<html><head><title/><script src="a.js"/></head><body>{body}</body></html>'
        for name, body in chapters.items()
        if body is not None
    }
    parts["META-INF/container.xml"] = xml("container", '<rootfile full-path="book/package.opf"/>')
    parts["book/package.opf"] = xml("package", f"<title>Sea Tales</title>{''.join(reversed(items))}{spine}")
    if encrypted:
        parts["META-INF/encryption.xml"] = xml("encryption", f'<CipherReference URI="book/{encrypted}"/>')
    return archive(path, parts)


PDF_IMAGE = b"q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q "


def pdf_text(*lines):
    return b"BT /F 10 Tf 14 TL 50 750 Td " + b" ".join(b"(%s) Tj T*" % line.encode() for line in lines) + b" ET"


def pdf_at(x, y, *lines, size=10, font="F"):
    shown = b" ".join(b"(%s) Tj T*" % line.encode("cp1252") for line in lines)
    return b" BT /%s %g Tf %g TL %g %g Td %s ET " % (font.encode(), size, size * 1.3, x, y, shown)


def pdf(
    path, pages, bookmarks=(), password=False, fields=(), annotations=(), letters=None, font=b"Helvetica", program=b""
):
    """`pages` are content streams, `bookmarks` pairs of a title and a page number, `fields` a form's entries.

    `letters` maps characters of the font /U to the text that they stand for. That is a standard `font`, or else
    the `program` of an embedded one.
    """
    pairs = "".join(f"<{ord(key):02X}> <{text.encode('utf-16-be').hex()}>" for key, text in (letters or {}).items())
    to_unicode = f"1 begincodespacerange <00> <FF> endcodespacerange {len(letters or ())} beginbfchar {pairs} endbfchar"
    first_field = 5 + 2 * len(pages)
    first_mark = first_field + len(fields)
    widgets = b" ".join(b"%d 0 R" % number for number in range(first_field, first_mark))
    mapping = first_mark + len(bookmarks) + 1
    font += b"/FontDescriptor<</Flags 4/FontFile3 %d 0 R>>" % (mapping + 1) if program else b""
    fonts = b"/F 3 0 R/U<</Type/Font/Subtype/Type1/BaseFont/%s/ToUnicode %d 0 R>>" % (font, mapping)
    fonts += b"/M<</Type/Font/Subtype/Type1/BaseFont/Courier>>/B<</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold>>"
    form = b"/AcroForm<</Fields[%s]>>" % widgets if fields else b""
    kids = b" ".join(b"%d 0 R" % (5 + 2 * index) for index in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/Outlines<</First %d 0 R>>%s>>" % (first_mark, form),
        b"<</Type/Pages/Count %d/Kids[%s]/MediaBox[0 0 612 792]>>" % (len(pages), kids),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        b"<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32),
    ]
    for packed in map(zlib.compress, pages):
        objects.append(
            b"<</Type/Page/Parent 2 0 R/Resources<</Font<<%s>>>>/Annots[%s]/Contents %d 0 R>>"
            % (fonts, widgets + b"".join(annotations), len(objects) + 2)
        )
        objects.append(b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(packed), packed))
    objects += [b"<</Type/Annot/Subtype/Widget/Rect[50 50 200 70]%s>>" % entries for entries in fields]
    for title, page in bookmarks:
        objects.append(
            b"<</Title(%s)/Dest[%d 0 R/Fit]/Next %d 0 R>>" % (title.encode(), 3 + 2 * page, len(objects) + 2)
        )
    streams = (b"<</Length %d>>stream\n%s\nendstream" % (len(data), data) for data in (to_unicode.encode(), program))
    objects += [b"null", *streams]
    data, table = bytearray(b"%PDF-1.4\n"), bytearray(b"0000000000 65535 f \n")
    for number, content in enumerate(objects, start=1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    size, lock = len(objects) + 1, b"/Encrypt 4 0 R/ID[(a)(a)]" if password else b""
    trailer = b"trailer<</Size %d/Root 1 0 R%s>>\nstartxref\n%d\n%%%%EOF" % (size, lock, len(data))
    path.write_bytes(data + b"xref\n0 %d\n" % size + table + trailer)
    return path


def compound(path, tree):
    """An OLE compound file. `tree` maps names to the bytes of small streams, or to further trees."""
    free, end = 0xFFFFFFFF, 0xFFFFFFFE
    entries, small, small_chain = [], bytearray(), []

    def add(name, content, kind):
        entry = {"name": name, "kind": kind, "right": free, "child": free, "start": end, "size": 0}
        entries.append(entry)
        if isinstance(content, dict):
            link = entry, "child"
            for inner, value in content.items():
                link[0][link[1]] = len(entries)
                link = add(inner, value, 1 if isinstance(value, dict) else 2), "right"
        elif content:
            assert len(content) < 4096
            entry.update(start=len(small_chain), size=len(content))
            small.extend(content + bytes(-len(content) % 64))
            small_chain.extend([*range(len(small_chain) + 1, len(small) // 64), end])
        return entry

    add("Root Entry", tree, 5).update(start=1, size=len(small))
    directory = b"".join(
        struct.pack("<64sHBBIII36xIQ", name := entry["name"].encode("utf-16-le"), len(name) + 2, entry["kind"], 1, free,
                    entry["right"], entry["child"], entry["start"], entry["size"])
        for entry in entries
    )  # fmt: skip
    chain, starts, body = [0xFFFFFFFD], [], b""
    for data, filler in (
        (small, b"\0"),
        (struct.pack(f"<{len(small_chain)}I", *small_chain), b"\xff"),
        (directory, b"\0"),
    ):
        starts.append(len(chain))
        body += data + filler * (-len(data) % 512)
        chain += [*range(len(chain) + 1, len(body) // 512 + 1), end]
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack("<16x5H6x", 0x3E, 3, 0xFFFE, 9, 6)
    header += struct.pack("<10I", 0, 1, starts[2], 0, 4096, starts[1], starts[2] - starts[1], end, 0, 0)
    path.write_bytes(header.ljust(512, b"\xff") + struct.pack(f"<{len(chain)}I", *chain).ljust(512, b"\xff") + body)
    return path


def outlook(properties, header_bytes=32, **storages):
    """A message, recipient or attachment for `compound`. A property is text, bytes, a number or another message."""
    tree, numbers = {f"__{name}_version1.0_#00000000": inner for name, inner in storages.items()}, bytes(header_bytes)
    for key, value in properties.items():
        if isinstance(value, int):
            numbers += struct.pack("<HHIQ", 0x40 if value >> 32 else 3, key, 0, value)
        else:
            kind = {str: "001F", bytes: "0102", dict: "000D"}[type(value)]
            tree[f"__substg1.0_{key:04X}{kind}"] = value.encode("utf-16-le") if isinstance(value, str) else value
    return tree | {"__properties_version1.0": numbers}
