import pytest


@pytest.mark.parametrize(
    ("text", "names", "n_rows"),
    [
        ("1.5,2,R\n2.5,1,M\n3.5,0,M\n", ["1", "2", "3"], 3),
        ("?,2,R\n2.5,1,M\n3.5,0,M\n", ["1", "2", "3"], 3),
        ("x,s,n\nb,s,y\nx,y,n\n", ["1", "2", "3"], 3),
        ("shape,colour\nx,s\nb,s\nx,y\n", ["shape", "colour"], 3),
        ("0,1,2,label\n" + "0.5,0.1,0.3,1\n" * 4, ["0", "1", "2", "label"], 4),
        ("0,1,2\n" + "0.5,0.1,0.3\n" * 4, ["0", "1", "2"], 4),
        ("kind,2019,2020,2021\n" + "a,5,3,4\nb,2,1,9\n" * 3, ["kind", "2019", "2020", "2021"], 6),
        ('"a" "b"\n"r1" 1 2\n"r2" 3 4\n"r3" 3 5\n', ["1", "a", "b"], 3),
        ("a,a,\n1,2,3\n4,5,6\n", ["a", "a.1", "3"], 2),
        ("x\n1\n2\n", ["x"], 2),
        ("x,y\n1,a\n", ["x", "y"], 1),
        ("x,y\n,a\n1,b\n2,\n", ["x", "y"], 3),
        ("kind,x\nTotal,1\nPart,2\nTotal,3\n", ["kind", "x"], 3),
        ("time,v\n12:30,1\n13:30,2\n", ["time", "v"], 2),
        ("city,x,y\nNew York,1,2\nRome,2,3\nSan Jose,,\n", ["city", "x", "y"], 3),
        ("name,h\nO'Neil,5'11\n'tis,6'\nA'a,3\n", ["name", "h"], 3),
        ("g,g,h\na,b,c\n1,2,3\n5,6,7\n1,1,1\n", ["a", "b", "c"], 3),
        ("Report for Jan, Feb\na,b,c\nx,y,z\nx,q,z\nw,y,z\n", ["a", "b", "c"], 3),
        (",0,1\n0,1.5,2\n1,2.5,1\n2,3,0\n3,1,1\n", ["index", "0", "1"], 4),
        ("colour,x\n#fff,1\n#000,2\n", ["colour", "x"], 2),
    ],
)
def test_header_is_detected(read, text, names, n_rows):
    table = read(text)
    assert (table.names, table.n_rows) == (names, n_rows)


def test_options_override_detection(read):
    assert read("1,2\n3,4\n5,6\n", header=True).n_rows == 2
    assert read("a,b\nc,d\n", header=False).n_rows == 2
    assert read("a^b\n1^2\n", delimiter="^").names == ["a", "b"]
    assert read("名前,x\n東京,1\n".encode("shift_jis"), encoding="shift_jis").names[0] == "名前"
