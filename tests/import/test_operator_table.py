import re

import onnx

from scripts import operator_table


def test_the_table_is_up_to_date():
    assert operator_table.updated_page() == operator_table.PAGE.read_text()


def test_the_page_accounts_for_every_operator():
    words = set(re.findall(r"\w+", operator_table.PAGE.read_text()))
    assert {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} <= words
