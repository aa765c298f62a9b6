// The one shader program for surfaces, overlays and point clouds. Its lights are fixed relative to the camera.

export const VERTEX_SHADER = `#version 300 es
layout(location = 0) in vec3 position;
layout(location = 1) in vec3 normal;
layout(location = 2) in vec3 color;
layout(location = 3) in vec2 uv;
uniform vec3 cameraPosition;
uniform mat3 cameraAxes;
uniform vec2 projectionScale, clipDistances;
uniform float pointSize; // in device pixels at depth 1, or 0 for triangles
out vec3 viewPosition, viewNormal, vertexColor;
out vec2 textureCoordinate;

void main() {
  viewPosition = (position - cameraPosition) * cameraAxes;
  viewNormal = normal / max(length(normal), 1e-30) * cameraAxes;
  vertexColor = color;
  textureCoordinate = vec2(uv.x, 1.0 - uv.y);
  float near = clipDistances.x;
  float far = clipDistances.y;
  float clipZ = (viewPosition.z * (far + near) + 2.0 * far * near) / (near - far);
  gl_Position = vec4(projectionScale * viewPosition.xy, clipZ, -viewPosition.z);
  gl_PointSize = clamp(pointSize / -viewPosition.z, 1.5, 24.0);
}`;

export const FRAGMENT_SHADER = `#version 300 es
precision highp float;
const vec3 KEY_LIGHT_DIRECTION = vec3(-0.45, 0.58, 0.68);
const vec3 FILL_LIGHT_DIRECTION = vec3(0.75, -0.1, 0.65);
uniform sampler2D baseTexture;
uniform vec4 baseColor;
uniform bool hasTexture;
uniform float pointSize, shadingStrength;
in vec3 viewPosition, viewNormal, vertexColor;
in vec2 textureCoordinate;
out vec4 fragmentColor;

void main() {
  vec3 normal = normalize(viewNormal + 1e-9);
  if (pointSize > 0.0) {
    if (length(gl_PointCoord - 0.5) > 0.5) discard;
    normal *= normal.z < 0.0 ? -1.0 : 1.0;
  } else {
    // Lighting is two-sided. Flat shading takes over where the smooth normal deviates, to keep edges sharp.
    vec3 faceNormal = normalize(cross(normalize(dFdx(viewPosition)), normalize(dFdy(viewPosition))));
    float cosine = dot(normal, faceNormal);
    normal = normalize(mix(faceNormal, normal * sign(cosine), smoothstep(0.78, 0.9, abs(cosine))));
  }
  vec4 texel = hasTexture ? texture(baseTexture, textureCoordinate) : vec4(1.0);
  if (texel.a < 0.5) discard;
  float ambientLight = 0.22 + 0.08 * normal.y;
  float keyLight = max(dot(normal, KEY_LIGHT_DIRECTION), 0.0);
  float fillLight = max(dot(normal, FILL_LIGHT_DIRECTION), 0.0);
  float light = pow(ambientLight + 0.7 * keyLight + 0.3 * fillLight, 0.6);
  fragmentColor = vec4(baseColor.rgb * vertexColor * texel.rgb * mix(1.0, light, shadingStrength), baseColor.a);
}`;
