// This key's part of the browser's storage, encrypted with a secret that the server gives only to a key in force.
// Browsers keep their own ciphers from pages served over plain HTTP, so this is ChaCha20, as in RFC 8439.

const NONCE_BYTES = 12;
const CONSTANTS = new Uint32Array(new TextEncoder().encode("expand 32-byte k").buffer);
// prettier-ignore
const QUARTERS = [
  [0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15],
  [0, 5, 10, 15], [1, 6, 11, 12], [2, 7, 8, 13], [3, 4, 9, 14],
];

let secret, prefix;

const rotated = (word, bits) => (word << bits) | (word >>> (32 - bits));

function chacha(nonce, bytes) {
  const state = Uint32Array.of(...CONSTANTS, ...secret, 0, ...new Uint32Array(nonce.buffer));
  const x = new Uint32Array(16);
  const stream = new Uint8Array(x.buffer);
  const step = (a, b, d, bits) => (x[d] = rotated(x[d] ^ (x[a] += x[b]), bits));
  return bytes.map((byte, at) => {
    if (at % 64 === 0) {
      x.set(state);
      for (let round = 0; round < 10; round++) {
        for (const [a, b, c, d] of QUARTERS) (step(a, b, d, 16), step(c, d, b, 12), step(a, b, d, 8), step(c, d, b, 7));
      }
      state.forEach((word, index) => (x[index] += word));
      state[12]++;
    }
    return byte ^ stream[at % 64];
  });
}

// The first half of `bytes` is the cipher's key, and a little of the rest tells this key's items from others'.
export function unlock(bytes) {
  secret = new Uint32Array(Uint8Array.from(bytes.slice(0, 32)).buffer);
  prefix = `ragserve ${location.pathname} ${bytes.slice(32, 44).join(".")} `;
}

export const nameOf = (item) => (item?.startsWith(prefix) ? item.slice(prefix.length) : "");

export const discard = (name) => localStorage.removeItem(prefix + name);

export function load(name) {
  try {
    const bytes = Uint8Array.from(localStorage.getItem(prefix + name), (character) => character.charCodeAt(0));
    return JSON.parse(new TextDecoder().decode(chacha(bytes.slice(0, NONCE_BYTES), bytes.slice(NONCE_BYTES))));
  } catch {
    return null;
  }
}

// Gives whether there was room.
export function store(name, value) {
  const nonce = crypto.getRandomValues(new Uint8Array(NONCE_BYTES));
  const bytes = [...nonce, ...chacha(nonce, new TextEncoder().encode(JSON.stringify(value)))];
  try {
    localStorage.setItem(prefix + name, bytes.map((byte) => String.fromCharCode(byte)).join(""));
    return true;
  } catch {
    return false;
  }
}
