// The websocket connection to the editor. server.py defines the binary format, and app.py the requests.

const ARRAY_TYPES = { uint8: Uint8Array, uint32: Uint32Array, float32: Float32Array };
const LENGTH_PREFIX_BYTES = 4;
const RECONNECT_DELAY_MS = 1000;

/** Decode the output of `encode_message` in server.py. The typed arrays in the result are views of `buffer`. */
function decodeMessage(buffer) {
  const headerLength = new DataView(buffer).getUint32(0, true);
  const header = new TextDecoder().decode(new Uint8Array(buffer, LENGTH_PREFIX_BYTES, headerLength));
  const dataOffset = LENGTH_PREFIX_BYTES + headerLength;
  return JSON.parse(header, (_, value) => {
    if (!value?.dtype) return value;
    return new ARRAY_TYPES[value.dtype](buffer, dataOffset + value.byteOffset, value.length);
  });
}

/**
 * Connect to the editor, and reconnect whenever the connection closes.
 * @param {Record<string, (message: object) => void>} messageHandlers One for each kind of message.
 * @param {() => void} onDisconnect Called whenever the connection closes or cannot be opened.
 * @returns {(action: string, fields?: object) => void} Sends a request, or drops it while disconnected.
 */
export function connectToServer(messageHandlers, onDisconnect) {
  let socket;
  function openSocket() {
    socket = new WebSocket(`ws://${location.host}/`);
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => {
      const message = decodeMessage(data);
      messageHandlers[message.kind](message);
    };
    socket.onclose = () => {
      onDisconnect();
      setTimeout(openSocket, RECONNECT_DELAY_MS);
    };
  }
  openSocket();
  return (action, fields = {}) => {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ action, ...fields }));
  };
}
