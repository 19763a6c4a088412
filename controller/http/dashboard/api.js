// This module sends authenticated requests to the controller. The key is kept in sessionStorage, so
// it is forgotten when the tab closes.

const STORED = 'rankherd-key';

export const signIn = (key) => sessionStorage.setItem(STORED, key.trim());
export const hasKey = () => Boolean(sessionStorage.getItem(STORED));

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function get(path) {
  const key = sessionStorage.getItem(STORED) ?? '';
  if (!/^[!-~]+$/.test(key)) throw new Refusal(401, 'no key');
  const response = await fetch(path, {
    headers: {Authorization: `Bearer ${key}`},
    signal: AbortSignal.timeout(15000),
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

export const getJson = async (path) => (await get(path)).json();
