"""Nothing of one key's is on the screen or in storage under another, or can be read once the key is gone."""

import json

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from playwright.sync_api import expect

from ragserve.config import Grant
from ragserve.server.http.keys import add_key, remove_key
from tests.server.page.steps import ask, button, give_key, hold_upload, pick

FILES = {"hr/walrus.txt": "The walrus salary is 50.", "sales/prices.txt": "The price is 9."}


def stored(page):
    return page.evaluate("({ ...localStorage })")


def assert_no_trace(page):
    everything = page.content() + json.dumps(stored(page)) + page.evaluate("JSON.stringify(sessionStorage)")
    assert "walrus" not in everything + page.get_by_label("Question", exact=True).input_value()


def test_a_change_of_key_in_mid_upload_leaves_nothing_and_each_key_has_its_own_chats(page, serve):
    key = 'clé 🔑 пароль "%;'
    page.goto(serve(FILES, api_key=key, keys=[{"name": "sales", "key": "other", "folders": ["sales"]}]).url)
    give_key(page, "wrong")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    give_key(page, key)
    ask(page, "What is the walrus salary?")
    page.keyboard.type("a walrus draft")
    hold_upload(page, "slow.txt")
    pick(page, {"slow.txt": "Text."})
    expect(page.locator("#progress")).to_be_visible()
    button(page, "Change key").click()  # A warning about the upload would be dismissed, and the page would stay.
    give_key(page, "other")
    expect(page.locator("#documents .name")).to_have_text(["prices.txt"])
    ask(page, "What is the price?")
    expect(page.locator("#chats .chat")).to_have_text(["What is the price?"])
    assert_no_trace(page)
    button(page, "Change key").click()
    give_key(page, key)
    expect(page.locator("#chats .chat")).to_have_text(["What is the walrus salary?"])


def test_a_key_that_is_withdrawn_leaves_nothing_on_the_screen(page, serve):
    client = serve(FILES)
    key = add_key(client.pipeline.settings, Grant(name="hr", folders=["hr"]))
    page.goto(client.url)
    give_key(page, key)
    ask(page, "What is the walrus salary?")
    expect(page.locator(".source")).to_contain_text("walrus")
    remove_key(client.pipeline.settings, "hr")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    assert_no_trace(page)
    assert key not in page.evaluate("JSON.stringify(sessionStorage)")


def test_chats_are_stored_in_chacha20_and_those_once_stored_in_the_clear_join_them(page, start):
    client = start(api_key="k")
    page.goto(client.url)
    turn = {"question": "walrus é😊", "state": "done", "text": "tusk " * 99, "reasoning": ""}
    chat = {"id": "1", "draft": "", "savedAt": 1, "turns": [turn | {"sources": [], "citations": [], "warnings": []}]}
    for owner in ("api_key", "another"):
        page.evaluate("([item, text]) => localStorage.setItem(item, text)", [f'chat / "{owner}" 1', json.dumps(chat)])
    give_key(page, "k")
    expect(page.locator("#chats .chat")).to_have_text(["walrus é😊"])
    secret = bytes(client.get("/web/session", {"Authorization": "Bearer k"}).json["secret"][:32])
    [item] = [text.encode("latin-1") for text in stored(page).values()]
    clear = Cipher(algorithms.ChaCha20(secret, bytes(4) + item[:12]), None).decryptor().update(item[12:])
    assert json.loads(clear)["turns"][0]["text"] == turn["text"]
    assert client.get("/web/session").status == 401


def test_the_cipher_gives_rfc_8439s_block_and_each_write_has_a_new_nonce(page, fake):
    page.goto(f"{fake.url}/health")
    write = """async (nonce) => {
        const { store, unlock } = await import("./web/vault.js");
        unlock([...Array(64).keys()]);
        if (nonce) crypto.getRandomValues = () => Uint8Array.from(nonce);
        store("item", "a".repeat(200));
        return Object.values(localStorage)[0];
    }"""
    assert len({page.evaluate(write)[:12] for _ in range(3)}) == 3
    item = page.evaluate(write, list(bytes.fromhex("000000090000004a00000000"))).encode("latin-1")
    block = bytes(byte ^ ord("a") for byte in item[12 + 64 : 12 + 128])  # Section 2.3.2 has the counter at 1.
    assert (block[:16].hex(), block[-8:].hex()) == ("10f1e7e4d13b5915500fdd1fa32071c4", "cbd083e8a2503c4e")
