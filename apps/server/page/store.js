// What outlives a reload. It is kept in IndexedDB, since images and replays soon outgrow localStorage.

import { showProblem } from "./dom.js";

const STORE = "kept";
let database = null;

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const complain = (error) => showProblem(`This browser will not keep the chat: ${error.message}`);

// Gives undefined for a key that was never saved.
export async function load(key) {
  try {
    const onupgradeneeded = ({ target }) => target.result.createObjectStore(STORE);
    database ??= await outcome(Object.assign(indexedDB.open("stretto"), { onupgradeneeded }));
    return await outcome(database.transaction(STORE).objectStore(STORE).get(key));
  } catch (error) {
    complain(error);
  }
}

// Does nothing unless a `load` has opened the database.
export function save(key, value) {
  if (!database) return;
  const transaction = database.transaction(STORE, "readwrite");
  transaction.onabort = () => complain(transaction.error);
  transaction.objectStore(STORE).put(value, key);
  transaction.commit();
}
